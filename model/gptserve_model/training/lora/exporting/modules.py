"""Which module of the base each change belongs to, for each kind of model that gptserve trains."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace

from torch import nn

from gptserve_model.config import ModelConfig, Origin
from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.usual_classes import is_conv1d, their_parts, usual_config
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import matrices_of
from gptserve_model.model import Model
from gptserve_model.training.lora.exporting.changes import Change
from gptserve_model.training.lora.exporting.layout import PeftLayout

log = logging.getLogger(__name__)


def place_changes(model: Model, changes: dict[str, Change], layout: PeftLayout) -> list[str]:
    """Add each change to the layout. The result names every module of the base, if that is known."""
    if isinstance(model.architecture, ModelConfig):
        return _in_usual_class(usual_config(model.name, model.architecture), changes, layout)
    if model.origin:
        return _in_its_class(model, model.origin, changes, layout)
    _in_own_module(model.graph, changes, layout)
    return []


def _in_usual_class(config: ModelConfig, changes: dict[str, Change], layout: PeftLayout) -> list[str]:
    """The parts of a matrix that we fuse and transformers does not all get the same lora_A."""
    modules = []
    for ours, change in changes.items():
        parts = their_parts(config, ours)
        for name, left in zip(parts, change.left.split(list(parts.values())), strict=True):
            modules.append(name.removesuffix(".weight"))
            if is_conv1d(config, ours):
                layout.add_conv1d(modules[-1], replace(change, left=left).swapped())
            else:
                layout.add_linear(modules[-1], replace(change, left=left))
    return modules  # These classes have no other modules of the same short names.


def _in_its_class(model: Model, origin: Origin, changes: dict[str, Change], layout: PeftLayout) -> list[str]:
    """The graph has the names that transformers gives weights in memory, and peft sees the same."""
    from transformers.pytorch_utils import Conv1D  # transformers is slow to import.

    from gptserve_model.formats.huggingface.config import parse_config
    from gptserve_model.formats.huggingface.quiet import failing_as, running_transformers
    from gptserve_model.formats.huggingface.weights import outline_of

    with running_transformers(), failing_as(f"transformers cannot build {model.name}"):
        outline = outline_of(parse_config(origin.config), sum(x.numel() for x in model.weights.values()))
    parameters = dict(outline.named_parameters(remove_duplicate=False))
    if unknown := changes.keys() - parameters.keys():
        raise _computed(min(unknown))
    for name, parameter in parameters.items():
        owner, _, own_name = name.rpartition(".")
        module = outline.get_submodule(owner)
        if not (change := changes.get(name)):
            continue
        if sum(other is parameter for other in parameters.values()) > 1:
            raise ModelError(f"several modules hold {name!r}, and peft would adapt only one of them")
        if own_name == "weight" and type(module).forward is nn.Linear.forward:
            layout.add_linear(owner, change)
        elif own_name == "weight" and isinstance(module, Conv1D):
            layout.add_conv1d(owner, change)
        else:
            swapped = change.is_stack and getattr(module, "is_transposed", False)
            layout.add_parameter(name, change.swapped() if swapped else change)
    return [name for name, _ in outline.named_modules()]


def _in_own_module(graph: Graph, changes: dict[str, Change], layout: PeftLayout) -> None:
    """A checkpoint does not say what classes its modules had, so the targets are parameters.

    peft's linear layer would be wrong for a class that does more than multiply, and would refuse most others.
    """
    by_module: dict[str, dict[str, Change]] = defaultdict(dict)
    for name, change in changes.items():
        if " " in name:  # The recorder's own names have a space, which an attribute's does not.
            raise _computed(name)
        module, _, own_name = name.rpartition(".")
        by_module[module][own_name] = change
    for module in [module for module, held in by_module.items() if "in_proj_weight" in held]:
        outward = by_module.get(f"{module}.out_proj", {}).get("weight")
        if module and outward and len(by_module[module]) == 1:
            layout.add_attention(module, by_module.pop(module)["in_proj_weight"], outward)
            del by_module[f"{module}.out_proj"]
    for module, held in by_module.items():
        (own_name, change), *others = held.items()
        if others and module:
            raise ModelError(
                f"peft needs the order in which {module!r} declares {own_name!r} and {others[0][0]!r}, "
                "and a checkpoint does not keep that"
            )
        layout.add_parameter(f"{module}.{own_name}".removeprefix("."), change)
    uses = Counter(view for node in graph.nodes for view in matrices_of(node) if view.name in changes)
    if shared := next((view.name for view, count in uses.items() if count > 1), None):
        log.warning(
            "Several layers use %s. If they are different modules, peft adapts only the one of that name "
            "until you call merge_and_unload().",
            shared,
        )


def _computed(name: str) -> ModelError:
    return ModelError(f"{name!r} is computed from the model's parameters, and peft adapts only parameters")
