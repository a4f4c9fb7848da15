"""Getting the model that a job asks for."""

from typing import Any

import torch
import transformers

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def load(request: dict[str, Any]) -> Any:
    """No code of the repository is run."""
    name, revision = request["model"], request["revision"]
    if transformers.utils.find_adapter_config_file(name, revision=revision):
        from .adapter import Adapter

        adapter = Adapter(name, revision)
        with adapter.base() as (base, base_revision):
            head_size = adapter.head_size() if request["with_reward_head"] else {}
            model, missing = load_weights(request, base, revision=base_revision, **head_size)
        missing = adapter.add_to(model, missing)
    else:
        model, missing = load_weights(request, name, revision=revision)
    # transformers has filled them with random numbers. Only a classifier reads the pooler.
    needed = [tensor for tensor in sorted(missing) if request["with_reward_head"] or "pooler" not in tensor]
    if needed:
        raise ValueError(f"{name} lacks tensors that {type(model).__name__} needs: {needed[:4]}")

    device = device_of(request["device"])
    is_slow_here = device.type == "cpu" and not (model.dtype == torch.bfloat16 and request["cpu_has_bf16"])
    if request["dtype"] == "auto" and is_slow_here:
        model = model.float()
    return model.to(device).eval()


def load_weights(request: dict[str, Any], name: str, **options: Any) -> tuple[Any, set[str]]:
    """Returns the model, and the names of its tensors that the checkpoint lacks."""
    options |= {"dtype": DTYPES.get(request["dtype"], "auto"), "trust_remote_code": False, "output_loading_info": True}
    if request["with_reward_head"]:
        loaders = [transformers.AutoModelForSequenceClassification]
    elif request["with_lm_head"]:
        loaders = [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText]
    else:
        loaders = [transformers.AutoModel]
    for loader in loaders:
        try:
            model, report = loader.from_pretrained(name, **options)
            return model, set(report["missing_keys"])
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
    raise ValueError(f"transformers has no {loaders[0].__name__} for {request['model']}")


def adopt(given: Any, request: dict[str, Any]) -> Any:
    """A model that the caller has loaded is neither moved nor converted."""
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
