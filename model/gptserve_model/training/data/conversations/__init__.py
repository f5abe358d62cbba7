"""From files of conversations to examples whose loss is on the answers."""
