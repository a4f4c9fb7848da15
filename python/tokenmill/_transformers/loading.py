"""Getting the model that a job asks for."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
CLASSIFIERS = [transformers.AutoModelForSequenceClassification]
LANGUAGE_MODELS = [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText]
BODIES = [transformers.AutoModel]


def load(request: dict[str, Any]) -> Any:
    """No code of the repository is run."""
    name, revision = request["model"], request["revision"]
    loaders = CLASSIFIERS if request["with_reward_head"] else LANGUAGE_MODELS if request["with_lm_head"] else BODIES
    options = {"dtype": DTYPES.get(request["dtype"], "auto")}
    if transformers.utils.find_adapter_config_file(name, revision=revision):
        model, missing = load_with_adapter(loaders, name, revision, options)
    else:
        model, missing = load_weights(loaders, name, revision, options)
    # transformers has filled them with random numbers. Only a classifier reads the pooler.
    needed = [tensor for tensor in sorted(missing) if request["with_reward_head"] or "pooler" not in tensor]
    if needed:
        raise ValueError(f"{name} lacks tensors that {type(model).__name__} needs: {needed[:4]}")

    device = device_of(request["device"])
    is_slow_here = device.type == "cpu" and not (model.dtype == torch.bfloat16 and request["cpu_has_bf16"])
    if request["dtype"] == "auto" and is_slow_here:
        model = model.float()
    return model.to(device).eval()


def load_weights(loaders: list[Any], name: str, revision: str | None, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """Returns the model of the first loader that has one, and the names of its tensors that the checkpoint lacks."""
    for loader in loaders:
        try:
            model, report = loader.from_pretrained(
                name, revision=revision, trust_remote_code=False, output_loading_info=True, **options
            )
            return model, set(report["missing_keys"])
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
    raise ValueError(f"transformers has no {loaders[0].__name__} for {name}")


def load_with_adapter(
    loaders: list[Any], name: str, revision: str | None, options: dict[str, Any]
) -> tuple[Any, set[str]]:
    from .adapter import Adapter

    adapter = Adapter(name, revision)
    refuse_methods_outside_the_layers([adapter.config])
    # An adapter's config names modules as the class does that it was trained in. So that class is loaded if it serves.
    reads_only_states = loaders is BODIES
    if reads_only_states and adapter.label_count():
        loaders = CLASSIFIERS
    elif reads_only_states and adapter.is_for_language_model():
        loaders = LANGUAGE_MODELS
    if loaders is LANGUAGE_MODELS and adapter.is_for_multimodal_model():
        loaders = LANGUAGE_MODELS[::-1]
    if loaders is CLASSIFIERS and adapter.label_count():
        options = options | {"num_labels": adapter.label_count()}
    with adapter.base() as (base, base_revision):
        model, missing = load_weights(loaders, base, base_revision, options)
    missing = adapter.add_to(model, missing)
    if reads_only_states and model.base_model is not model:
        missing = {tensor for tensor in missing if tensor.startswith(f"{model.base_model_prefix}.")}
    return model, missing


def refuse_methods_outside_the_layers(peft_configs: Iterable[Any]) -> None:
    """These act in the forward pass of PEFT's wrapper, and the engine runs the body beneath it."""
    for config in peft_configs:
        if config.is_prompt_learning or config.peft_type in ("XLORA", "POLY"):
            raise ValueError(f"the PEFT method {config.peft_type.value} is not supported")
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError("`alora_invocation_tokens` is set, which is not supported")


def adopt(given: Any, request: dict[str, Any]) -> Any:
    """A model that the caller has loaded is neither moved nor converted."""
    # `torch.compile` wraps a model, and the engine runs its parts.
    given = getattr(given, "_orig_mod", given)
    refuse_methods_outside_the_layers(getattr(given, "peft_config", {}).values())
    model = given.get_base_model() if hasattr(given, "get_base_model") else given
    if DTYPES.get(request["dtype"], model.dtype) != model.dtype:
        raise ValueError(f"the model is in {model.dtype}, and `dtype` is {request['dtype']}. Convert it yourself")
    if request["device"] != "auto" and device_of(request["device"]).type != model.device.type:
        raise ValueError(f"the model is on {model.device}, and `device` is {request['device']}. Move it yourself")
    return model


def device_of(name: str) -> Any:
    if name == "cuda:all":
        raise ValueError("this engine runs on one card. Give each card a shard, or a Ray worker")
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return torch.device(name)
