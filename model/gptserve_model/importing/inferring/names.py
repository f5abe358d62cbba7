"""What the names that authors give to tensors and settings usually mean."""

import re
from functools import lru_cache

MEANINGS = {
    "heads": r"(n|num|nb|no|number)?(of)?(att|attn|attention|q|query)?heads?(count|num|number)?|nh",
    "kv_heads": r"(n|num)?((kv|keyvalue)(heads?|groups)|querygroups)",
    "head_size": r"head(size|dim)|d(head|k|v)|dimhead",
    "width": r"(n|d|dim|num)?(embd|embed|emb|embedding|model)s?(dim|size|dimension)?"
    r"|dim|width|hidden(size|dim)",
    "mlp_width": r"(d|dim|n)?(ff|ffn|mlp|feedforward|inner|intermediate)(hidden)?(dim|size|width)?",
    "layers": r"(n|num|nb|no|number)?(of)?(hidden|decoder|transformer)?(layers?|blocks)(count|num)?|depth",
    "vocab_size": r"(n|num|d)?vocab(ulary)?(size|len)?|(n|num)tokens?",
    "context": r"blocksize|(n|max)?(ctx|context|seq|sequence)(len|length|size|window)?|maxlen(gth)?"
    r"|(n|max)pos(itions?)?(embeddings)?",
    "activation": r"(hidden|mlp|ffn)?act(ivation)?(fn|func|function)?",
    "norm_eps": r"(layer|rms)?(norm|ln)eps(ilon)?",
    "rotary_base": r"(rope|rotary)(theta|base)",
    "dropout": r".*(drop|dropout)(rate|p|prob|ratio)?",
    "device": r"device",
}
# Kept apart from the meanings, because some authors call their context a window.
WINDOW = re.compile(r".*(window|local|lookback|span|band).*|(swa|win)(_?(size|len))?", re.IGNORECASE)

# The words that get run together in tensors' names. A single letter counts only at either end.
PARTS = (
    "attention|attn|att|self|multi|causal|heads?|qkv|kv|query|queries|keys?|values?|projection|proj|linear|lin|"
    "layer|dense|output|out|input|in|to|feed|forward|ffn|ff|mlp|fc|up|down|gate|norm|rms|ln|pre|post|final|"
    "tokens?|tok|word|positional|position|pos|embeddings?|embed|embd|emb|encoding|table|lm|weights?|bias|"
    "[qkvo]proj"
)
RUN_TOGETHER = re.compile(rf"([qkvocw]??)((?:{PARTS})+)([qkvo]?)")
FIRST_PART = re.compile(rf"(?:{PARTS})(?=(?:{PARTS})*$)")


@lru_cache(maxsize=4096)
def meaning(name: str) -> str | None:
    """The quantity that a setting called `name` holds, in any style of spelling."""
    plain = name.lower().replace("_", "")
    if plain in (
        "model",
        "head",
        "layer",
        "seq",
        "sequence",
        "vocab",
        "embedding",
        "embed",
        "emb",
        "mlp",
        "ffn",
    ):
        return None  # things, not sizes
    return next((quantity for quantity, pattern in MEANINGS.items() if re.fullmatch(pattern, plain)), None)


def split_word(word: str) -> list[str]:
    """`selfattnq` is self, attn, q. A word that is not wholly made of known ones stays whole."""
    match = None if re.fullmatch(PARTS, word) else RUN_TOGETHER.fullmatch(word)
    return list(filter(None, [match[1], *FIRST_PART.findall(match[2]), match[3]])) if match else [word]
