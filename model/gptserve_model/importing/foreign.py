"""From a checkpoint that other code saved to a model. A fact is shown, matched or given: never guessed."""

import logging
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ModelError, describe
from gptserve_model.files import read_text
from gptserve_model.importing import vocabularies
from gptserve_model.importing.assembly import Answers, assemble, questions, relevant
from gptserve_model.importing.huggingface_config import ACTIVATIONS
from gptserve_model.importing.matching import Reference, match
from gptserve_model.importing.names import meaning
from gptserve_model.importing.reading import Saved, read_saved
from gptserve_model.importing.roles import Roles, find_roles
from gptserve_model.importing.settings import ImportSettings, flag
from gptserve_model.importing.source.launch import run_source
from gptserve_model.model import Model
from gptserve_model.tokenizer import Tokenizer
from gptserve_model.weights import check_weights

log = logging.getLogger(__name__)

NANOGPT_SETTINGS = ("n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size")
NANOGPT_FACTS = {"activation": "gelu", "norm": "layernorm", "norm_placement": "pre", "norm_eps": 1e-5}
NANOGPT_FACTS |= {
    "attention_scale": "head",
    "embedding_scale": 1.0,
    "qkv_order": "qkv",
    "qkv_layout": "stacked",
}
GPT2_VOCABULARIES = (50257, 50304)
STARTS, ENDS = ("<s>", "<bos>", "<sos>", "<|endoftext|>"), ("</s>", "<eos>", "<|endoftext|>")
PLACEHOLDERS = {"heads": "N", "activation": "NAME", "positions": "KIND", "context": "N"}  # nothing is usual


def import_checkpoint(path: Path, settings: ImportSettings) -> Model:
    if settings.source and settings.reference:
        raise ModelError("give --source or --reference, not both")
    if settings.set and not settings.source:
        raise ModelError("--set is for the class in --source")
    saved = read_saved(path)
    roles = find_roles(saved.tensors)
    stored = _stored_facts(saved)
    open_questions = _narrow(questions(roles), stored, settings.architecture)
    context = settings.context or _shown_context(roles, stored)
    _check_shapes(roles, open_questions)
    tokenizer = _tokenizer(path, saved, len(roles.embedding), settings)

    reference = None
    if settings.source:
        sample = settings.text or settings.chars
        ids = tokenizer.encode(read_text(sample)[-200_000:]) if sample and tokenizer else []
        reference, context = run_source(path, roles, settings, context, ids)
    elif settings.reference:
        reference = Reference.read(settings.reference, len(roles.embedding))
    if not context and roles.positions is not None:
        context = len(roles.positions)
    if reference and not context:
        context = reference.ids.shape[1]
        log.info(
            "Nothing else gives the context length, so it is the reference's: %d. See --context.", context
        )
    if roles.positions is not None and max(context or 0, reference.ids.shape[1] if reference else 0) > len(
        roles.positions
    ):
        raise ModelError(f"it has positions for {len(roles.positions)} tokens, and more were asked for")

    if reference:
        answers, difference = match(roles, open_questions, reference)
        what = "your own class" if settings.source else "the reference"
        log.info("%s matches %s: logits differ by at most %.1e.", path.name, what, difference)
    else:
        answers = _known_answers(roles, open_questions, stored.keys() | settings.architecture.keys(), context)
    assert context
    log.info(
        "It is %s --context %d", " ".join(f"{flag(k)} {v}" for k, v in relevant(answers).items()), context
    )
    try:
        config, weights = assemble(roles, answers, context)
    except ValidationError as error:
        raise ModelError(describe(error)) from None
    return Model(path.stem, config, weights, tokenizer, _defaults(tokenizer))


def _is_nanogpt(saved: Saved) -> bool:
    stored = all(f"model_args.{name}" in saved.extras for name in NANOGPT_SETTINGS)
    return stored and {"transformer.h.0.attn.c_attn.weight", "transformer.wpe.weight"} <= saved.tensors.keys()


def _stored_facts(saved: Saved) -> dict[str, Any]:
    """What the checkpoint's own settings say. Two settings that disagree say nothing."""
    found: dict[str, set[Any]] = {}
    for name, value in saved.settings().items():
        quantity = meaning(name)
        if quantity == "activation" and str(value).lower() in ACTIVATIONS:
            found.setdefault(quantity, set()).add(ACTIVATIONS[value.lower()])
        elif quantity in ("heads", "context") and type(value) is int and value > 0:
            found.setdefault(quantity, set()).add(value)
        elif quantity in ("norm_eps", "rotary_base") and type(value) in (int, float) and value > 0:
            found.setdefault(quantity, set()).add(float(value))
    facts = {quantity: values.pop() for quantity, values in found.items() if len(values) == 1}
    return (NANOGPT_FACTS if _is_nanogpt(saved) else {}) | facts


def _narrow(asked: dict[str, list[Any]], stored: dict[str, Any], given: Answers) -> dict[str, list[Any]]:
    """A flag is the only candidate. A stored value is the first."""
    for name, value in given.items():
        if name not in asked:
            raise ModelError(f"{flag(name)} does not apply: the checkpoint's tensors already settle it")
        if name == "heads" and value not in asked[name]:
            raise ModelError(f"--heads {value} does not fit the tensors, which allow {sorted(asked[name])}")
    if stored.get("heads") not in asked["heads"]:
        stored.pop("heads", None)
    return {
        name: [given[name]] if name in given else list(dict.fromkeys([stored.get(name, values[0]), *values]))
        for name, values in asked.items()
    }


def _check_shapes(roles: Roles, asked: dict[str, list[Any]]) -> None:
    """Refuse misshapen or broken weights before any time is spent on them."""
    usual = {name: candidates[0] for name, candidates in asked.items()}
    try:
        check_weights(
            *assemble(roles, usual | ({"positions": "none"} if "positions" in usual else {}), context=1)
        )
    except (RuntimeError, IndexError) as error:
        raise ModelError(f"its layers do not all have the same shapes: {error}") from None


def _shown_context(roles: Roles, stored: dict[str, Any]) -> int | None:
    """A table of sinusoids is often made far longer than the context, so it shows nothing."""
    table = roles.positions
    learned = len(table) if table is not None and not set(table[0].tolist()) <= {0.0, 1.0} else None
    return min(filter(None, [stored.get("context"), roles.mask_size, learned]), default=None)


def _known_answers(
    roles: Roles, asked: dict[str, list[Any]], known: set[str], context: int | None
) -> Answers:
    answers = {name: candidates[0] for name, candidates in asked.items()}
    unknown = [name for name in relevant(answers) if len(asked[name]) > 1 and name not in known | roles.shown]
    if not context:
        unknown.append("context")
    if not unknown:
        return answers
    line = " ".join(f"{flag(name)} {PLACEHOLDERS.get(name) or answers[name]}" for name in unknown)
    choices = [
        f"{flag(n)}: {', '.join(map(str, sorted(asked[n])))}"
        for n in unknown
        if n in PLACEHOLDERS and n in asked
    ]
    raise ModelError(
        "its weights do not show everything that changes its output. Give --source with the model's code, "
        "or --reference; or check these usual values against that code, and add them:\n  "
        + "\n    ".join([line, *choices])
    )


def _tokenizer(path: Path, saved: Saved, rows: int, settings: ImportSettings) -> Tokenizer | None:
    if settings.tokenizer and settings.chars:
        raise ModelError("give --tokenizer or --chars, not both; a sample for settling options is --text")
    if settings.tokenizer == "none":
        return None
    if settings.chars:
        return vocabularies.from_training_text(settings.chars, rows)
    if settings.tokenizer:
        tokenizer = vocabularies.open_tokenizer(settings.tokenizer)
    elif tokens := vocabularies.stored_vocabulary(saved.extras):
        tokenizer = vocabularies.from_tokens(tokens)
    elif _is_nanogpt(saved) and (name := _nanogpt_tokenizer(path, saved, rows)):
        tokenizer = vocabularies.open_tokenizer(name)
    else:
        likely = " (its size suggests --tokenizer gpt2)" if rows in GPT2_VOCABULARIES else ""
        raise ModelError(
            f"it holds no vocabulary for its {rows} tokens{likely}. Give --chars TRAINING_TEXT for "
            "sorted(set(text)), --tokenizer FILE_OR_HUB_NAME, or --tokenizer none to work with token ids"
        )
    size = max(tokenizer.ids) + 1
    padded = rows % 8 == 0 and 0 < rows - size < max(128, rows // 50)
    if size != rows and not padded:
        raise ModelError(
            f"the tokenizer has {size} tokens and the embedding has {rows} rows, so it is another's"
        )
    return tokenizer


def _nanogpt_tokenizer(path: Path, saved: Saved, rows: int) -> str | None:
    """Where nanoGPT keeps a dataset's vocabulary. Without one, it uses GPT-2's."""
    dataset = Path("data", Path(str(saved.extras.get("config.dataset"))).name, "meta.pkl")
    places = [path.resolve().parent.parent / dataset, dataset, path.with_name("meta.pkl")]
    found = next((str(place) for place in places if place.is_file()), None)
    return found or ("gpt2" if rows in GPT2_VOCABULARIES else None)


def _defaults(tokenizer: Tokenizer | None) -> GenerationDefaults:
    def ids(names: tuple[str, ...]) -> list[int]:
        spellings = [spelling for name in names for spelling in (name, name.upper())]
        return [id_ for name in spellings if tokenizer and (id_ := tokenizer.id_of(name)) is not None]

    return GenerationDefaults(bos_id=next(iter(ids(STARTS)), None), eos_ids=tuple(ids(ENDS)))
