"""Ways to try a grammar with no model, through its masks over a vocabulary of bytes."""

import random

import numpy as np

from gptserve.engine.decoding.grammar.constraint import Constraint
from gptserve.engine.decoding.grammar.grammars import Grammars
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from tests.support.models import random_model

TOKENIZER = Tokenizer.from_characters("§")  # it has a token for each byte too
EOS = TOKENIZER.id_of(END_OF_TEXT)
GRAMMARS = Grammars(random_model(TOKENIZER, eos_ids=(EOS,), vocab_size=len(TOKENIZER.ids)).info)
PIECES = [TOKENIZER.piece(token) for token in range(len(TOKENIZER.ids))]
TOKEN_OF = {piece[0]: token for token, piece in enumerate(PIECES) if len(piece) == 1}


def compiled(grammar):
    schema, regex = (None, grammar) if isinstance(grammar, str) else (grammar, None)
    return Constraint(GRAMMARS.grammar(schema, regex))


def accepts(start, text):
    """Whether an answer could be this text, and end with `stop`."""
    constraint = start.for_guess()
    for byte in text.encode():
        if constraint.stuck or not constraint.allows(TOKEN_OF[byte]):
            return False
        constraint.advance(TOKEN_OF[byte])
    return not constraint.stuck and constraint.allows(EOS)


def walks(grammar, count, liked="0129.-e6"):
    """The whole answers among `count` random ones. Each walk has its own tastes, and so finds corners."""
    start, chance, texts = compiled(grammar), random.Random(0), []
    for _ in range(count):
        weights = np.array([chance.random() ** 8 + 1e-9 for _ in PIECES])
        weights[[TOKEN_OF[byte] for byte in chance.sample(liked.encode(), 2)]] = 10
        constraint, text = start.for_guess(), b""
        for length in range(200):
            assert not constraint.stuck, text
            if length == 40:
                weights[[EOS, *(TOKEN_OF[byte] for byte in b'"]}@:')]] = 100
            allowed = np.flatnonzero(np.unpackbits(constraint.allowed.view(np.uint8), bitorder="little"))
            if (token := int(chance.choices(allowed, weights[allowed])[0])) == EOS:
                texts.append(text.decode())
                break
            text += PIECES[token]
            constraint.advance(token)
    assert len(texts) > count / 4
    return texts
