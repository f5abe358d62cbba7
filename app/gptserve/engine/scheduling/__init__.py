"""Which tokens each step computes, and which blocks of the paged KV cache hold them."""
