"""The tokenizer, special tokens and chat template of a folder, as transformers puts them together."""

import codecs
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from gptserve_model.config import GenerationDefaults, SamplingDefaults
from gptserve_model.errors import ModelError, TextError
from gptserve_model.formats.huggingface.folder import CONFIG, SMALL_FILES, ModelFolder
from gptserve_model.formats.huggingface.named_templates import as_one_template
from gptserve_model.formats.kinds import refuse_placeholder
from gptserve_model.tokenizers.tokenizer import PROBES, Tokenizer

log = logging.getLogger(__name__)

TheirTokenizer = transformers.PreTrainedTokenizerFast


def load_tokenizer(folder: ModelFolder) -> TheirTokenizer:
    for file in folder.files(SMALL_FILES):
        refuse_placeholder(file)
    settings, model_settings = folder.settings("tokenizer_config.json"), folder.settings(CONFIG)
    folder.settings("tokenizer.json")  # transformers would not say which file is damaged.
    class_name = settings.get("tokenizer_class") or model_settings.get("tokenizer_class")
    family = str(model_settings.get("model_type"))
    _check_class(class_name or TOKENIZER_MAPPING_NAMES.get(family))
    # transformers chooses a class by the family and these two names, and needs nothing else of config.json.
    known = family in transformers.CONFIG_MAPPING
    config = transformers.AutoConfig.for_model(family) if known else transformers.PreTrainedConfig()
    config.tokenizer_class, config.name_or_path = class_name, folder.identity

    with _without_byte_order_marks(folder) as path:
        try:
            theirs = transformers.AutoTokenizer.from_pretrained(path, config=config, trust_remote_code=False)
        except ValueError as error:
            if "trust_remote_code" in str(error):  # Its advice is an option that we will never have.
                raise ModelError(
                    "its tokenizer needs the code that auto_map names, which is never run"
                ) from None
            raise
        if not isinstance(theirs, TheirTokenizer):
            raise _not_convertible(type(theirs).__name__)
        if not class_name and (path / "tokenizer.json").is_file():
            # With no class named, transformers puts the vocabulary under the rules of the family's usual
            # tokenizer. If the author trained another kind, that drops part of every text.
            as_saved = TheirTokenizer.from_pretrained(path)
            if _keeps_text(as_saved, as_saved) and not _keeps_text(theirs, as_saved):
                theirs = as_saved
    if getattr(theirs.backend_tokenizer.model, "dropout", None):  # It is for training, and is random.
        theirs.backend_tokenizer.model.dropout = None
    return theirs


def convert_tokenizer(theirs: TheirTokenizer, rows: int) -> Tokenizer:
    """Our tokenizer for a model with `rows` rows in its embedding, checked against `theirs`."""
    definition = json.loads(theirs.backend_tokenizer.to_str())
    left_out = _drop_tokens_without_rows(definition, rows, _default_template(theirs) or "")
    if theirs.split_special_tokens:
        _make_special_tokens_unreachable(definition)
    ours = Tokenizer(json.dumps(definition, ensure_ascii=False))

    special = [token for token in theirs.all_special_tokens[:8] if token not in left_out]
    for text in (*PROBES, *(f"{token}a {token} a" for token in special)):
        with suppress(TextError):  # We refuse a text that has no tokens, where transformers drops it.
            ids, expected = ours.encode(text), theirs.encode(text)
            appended = expected[len(ids) :]  # A prompt never gets EOS.
            if ids != expected[: len(ids)] or not set(appended) <= set(theirs.added_tokens_decoder):
                raise ModelError(
                    f"its tokenizer, a {type(theirs).__name__}, does something that gptserve does not: "
                    f"transformers reads {text!a} as {expected}, and gptserve as {ids}"
                )
    return ours


def convert_object(theirs: object, rows: int) -> tuple[Tokenizer, GenerationDefaults]:
    """A tokenizer that the caller has loaded, with its special tokens and chat template."""
    if not isinstance(theirs, TheirTokenizer):
        raise _not_convertible(type(theirs).__name__)
    return convert_tokenizer(theirs, rows), defaults_from([], theirs, rows)


def with_models_defaults(defaults: GenerationDefaults, model: Any, rows: int) -> GenerationDefaults:
    """Adds what a loaded transformers model says of itself, so that it behaves as its folder would."""
    configs = [getattr(model, name, None) for name in ("generation_config", "config")]
    own = defaults_from([config.to_dict() for config in configs if config is not None], None, rows)
    ends: dict[str, Any] = {
        "bos_id": defaults.bos_id if own.bos_id is None else own.bos_id,
        "eos_ids": tuple(dict.fromkeys([*own.eos_ids, *defaults.eos_ids])),
        "on_context_full": own.on_context_full,
    }
    if (generation := getattr(model, "generation_config", None)) is not None:
        # The full dict would also have transformers' own defaults.
        ends["sampling"] = SamplingDefaults.from_generation_config(generation.to_diff_dict())
    return defaults.model_copy(update=ends)


def defaults_from(
    sources: list[dict[str, Any]], theirs: TheirTokenizer | None, rows: int
) -> GenerationDefaults:
    """The first of `sources` is the generation config."""

    def ids(key: str) -> list[int]:
        """The model's ids for a special token, then the tokenizer's, which a fine-tune may change alone."""
        named: Any = next((source[key] for source in sources if source.get(key) is not None), [])
        candidates = [*(named if isinstance(named, list) else [named]), getattr(theirs, key, None)]
        # A small model made from GPT2Config keeps the default 50256, which it can never produce.
        return list(dict.fromkeys(id_ for id_ in candidates if isinstance(id_, int) and 0 <= id_ < rows))

    return GenerationDefaults(
        bos_id=next(iter(ids("bos_token_id")), None),
        eos_ids=tuple(ids("eos_token_id")),
        on_context_full="stop",
        chat_template=None if theirs is None else _default_template(theirs),
        chat_tokens={} if theirs is None else theirs.special_tokens_map,
        sampling=SamplingDefaults.from_generation_config(sources[0] if sources else {}),
    )


def _default_template(theirs: TheirTokenizer) -> str | None:
    templates = theirs.chat_template
    template: str | None = as_one_template(templates) if isinstance(templates, dict) else templates
    return template


def _check_class(name: str | None) -> None:
    """transformers calls whatever it has by this name, and some of that would offer to run a model's code."""
    found = tokenizer_class_from_name(name.removesuffix("Fast")) if name else None
    if found is None or found is transformers.PreTrainedTokenizer:  # These get the generic tokenizer.
        return
    if not (isinstance(found, type) and issubclass(found, TheirTokenizer)):
        raise _not_convertible(str(name))


def _not_convertible(name: str) -> ModelError:
    return ModelError(f"its tokenizer_class is {name!r:.80}, which cannot be written as a tokenizer.json")


@contextmanager
def _without_byte_order_marks(folder: ModelFolder) -> Iterator[Path]:
    """The folder, or a copy if a Windows editor has left marks in it, which transformers does not skip."""
    contents = {file.relative_to(folder.path): file.read_bytes() for file in folder.files(SMALL_FILES)}
    if not any(content.startswith(codecs.BOM_UTF8) for content in contents.values()):
        yield folder.path
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, content in contents.items():
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
        yield Path(copy)


def _keeps_text(tokenizer: TheirTokenizer, as_saved: TheirTokenizer) -> bool:
    """Whether a text that the vocabulary can spell comes back from its tokens."""
    ordinary = sorted(set(as_saved.get_vocab().values()) - set(as_saved.added_tokens_decoder))
    sample = str(as_saved.decode(ordinary[:1000] + ordinary[-1000:])).replace("\ufffd", "")
    normalised = _round_trip(as_saved, sample)
    return _round_trip(tokenizer, normalised) == normalised


def _round_trip(tokenizer: TheirTokenizer, text: str) -> str:
    return str(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))).strip()


def _drop_tokens_without_rows(definition: dict[str, Any], rows: int, template: str) -> list[str]:
    """A padding token is often added with no row for it, and transformers adds its classes' defaults.

    The model works without them, unless prompts are given one. Then they stay, and it is refused.
    """
    beyond = [token["content"] for token in definition["added_tokens"] if token["id"] >= rows]
    written = template + json.dumps(definition["post_processor"], ensure_ascii=False)
    if not beyond or any(token in written for token in beyond):
        return []
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < rows]
    log.info("The embedding has no row for %s, so that is read as text.", ", ".join(map(ascii, beyond[:5])))
    return beyond


def _make_special_tokens_unreachable(definition: dict[str, Any]) -> None:
    """A tokenizer.json cannot say `split_special_tokens`. Plain tokens that no merge makes do the same."""
    vocabulary, added = definition["model"]["vocab"], definition["added_tokens"]
    if isinstance(vocabulary, dict):  # Other added tokens go in too, or they would be numbered afresh.
        vocabulary.update({token["content"]: token["id"] for token in added})
    definition["added_tokens"] = [token for token in added if not token["special"]]
