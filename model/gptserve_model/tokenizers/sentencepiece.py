"""A SentencePiece model as the text of a tokenizer.json."""

from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers

from gptserve_model.errors import ModelError

SPACE = "▁"


def convert_sentencepiece(path: Path) -> str:
    """Rebuild a unigram or BPE model with the tokenizers library, so that it gives the same ids."""
    from google.protobuf.message import DecodeError  # These are slow to import, and seldom needed.
    from sentencepiece import sentencepiece_model_pb2 as schema

    try:
        proto = schema.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = schema.ModelProto()
    if not proto.pieces:
        raise ModelError(f"{path.name} is not a SentencePiece model")
    trainer = proto.trainer_spec
    rules = proto.normalizer_spec
    kinds = proto.SentencePiece
    if trainer.model_type == trainer.WORD or trainer.treat_whitespace_as_suffix:
        raise ModelError(f"{path.name} splits by word or puts spaces last, which gptserve does not implement")

    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        inner = tokenizers.Tokenizer(models.Unigram(scored, trainer.unk_id, trainer.byte_fallback))
    else:
        # SentencePiece joins whichever two neighbours make the piece with the best score.
        ids = {piece.piece: id_ for id_, piece in enumerate(proto.pieces)}
        ranked = sorted((p for p in proto.pieces if p.type == kinds.NORMAL), key=lambda piece: -piece.score)
        splits = ((p.piece[:at], p.piece[at:]) for p in ranked for at in range(1, len(p.piece)))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        inner = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=trainer.byte_fallback))

    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    inner.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    strip = decoders.Strip(" ", int(rules.add_dummy_prefix), 0)
    inner.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip]
    )
    inner.add_special_tokens([p.piece for p in proto.pieces if p.type in (kinds.CONTROL, kinds.UNKNOWN)])
    whole = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    inner.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in whole])
    return str(inner.to_str())
