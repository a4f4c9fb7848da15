"""A PEFT adapter, loaded apart from its base. Loaded together, transformers does not report what the base lacks."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft

HEAD_WEIGHTS = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")
LM_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Adapter:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.config: Any = peft.PeftConfig.from_pretrained(name, revision=revision)
        self.tensors = peft.load_peft_weights(name, device="cpu", revision=revision)

    @contextmanager
    def base(self) -> Iterator[tuple[str, str | None]]:
        """Its name and revision. A base in the adapter's own folder gets a folder of links, without the adapter."""
        if not Path(self.name, "config.json").exists():
            yield self.config.base_model_name_or_path, self.config.revision
            return
        with tempfile.TemporaryDirectory() as links:
            for file in Path(self.name).iterdir():
                if file.name != "adapter_config.json":
                    Path(links, file.name).symlink_to(file.resolve())
            yield links, None

    def label_count(self) -> int | None:
        """An adapter holds a whole head, but no config that says how many labels that has."""
        return next((len(tensor) for name, tensor in self.tensors.items() if name.endswith(HEAD_WEIGHTS)), None)

    def is_for_language_model(self) -> bool:
        trained_class = (self.config.auto_mapping or {}).get("base_model_class", "")
        return bool(self.config.task_type == "CAUSAL_LM" or trained_class.endswith(LM_CLASSES))

    def is_for_multimodal_model(self) -> bool:
        return any(".language_model." in name for name in self.tensors)

    def add_to(self, model: Any, missing: set[str]) -> set[str]:
        """Returns the tensors that are missing afterwards."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        table = embedding.weight
        is_tied = head is not None and head.weight is table
        if getattr(self.config, "use_dora", False) or self.resizes(model, embedding):
            raise ValueError(
                "transformers cannot load DoRA, or an adapter with a new vocabulary. The native engine can"
            )
        report = model.load_adapter(peft_config=self.config, adapter_state_dict=self.tensors)
        if unused := sorted(tensor for tensor in report.unexpected_keys if ".lora_" in tensor):
            raise ValueError(f"{self.name} has tensors that {type(model).__name__} would leave out: {unused[:4]}")
        if is_tied:
            # An adapter may bring the table under either name, and transformers then gives it to that module alone.
            embedding.weight = head.weight = head.weight if embedding.weight is table else embedding.weight
        modules = model.named_modules()
        replaced = tuple(f"{name}." for name, module in modules if isinstance(module, peft.utils.ModulesToSaveWrapper))
        return {tensor for tensor in missing if not tensor.startswith(replaced)} | set(report.missing_keys)

    def resizes(self, model: Any, embedding: Any) -> bool:
        prefix = next(f"{name}." for name, module in model.named_modules() if module is embedding)
        tables = (tensor for name, tensor in self.tensors.items() if prefix in name and name.endswith(".weight"))
        return any(table.shape != embedding.weight.shape for table in tables)
