"""A PEFT adapter, loaded apart from its base. Loaded together, transformers does not report what the base lacks."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft

HEAD_WEIGHTS = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")


@dataclass
class Adapter:
    name: str
    revision: str | None

    @contextmanager
    def base(self) -> Iterator[tuple[str, str | None]]:
        """Its name and revision. A base in the adapter's own folder gets a folder of links, without the adapter."""
        if not Path(self.name, "config.json").exists():
            config = peft.PeftConfig.from_pretrained(self.name, revision=self.revision)
            yield str(config.base_model_name_or_path), config.revision
            return
        with tempfile.TemporaryDirectory() as links:
            for file in Path(self.name).iterdir():
                if file.name != "adapter_config.json":
                    Path(links, file.name).symlink_to(file.resolve())
            yield links, None

    def head_size(self) -> dict[str, int]:
        """An adapter holds a whole head, but no config that says how many labels that has."""
        weights = peft.load_peft_weights(self.name, device="cpu", revision=self.revision)
        heads = [weight for name, weight in weights.items() if name.endswith(HEAD_WEIGHTS)]
        return {"num_labels": len(heads[0])} if heads else {}

    def add_to(self, model: Any, missing: set[str]) -> set[str]:
        """Returns the tensors that are missing afterwards."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        table = embedding.weight
        is_tied = head is not None and head.weight is table
        report = model.load_adapter(self.name, adapter_kwargs={"revision": self.revision})
        if is_tied:
            # An adapter may bring the table under either name, and transformers then gives it to that module alone.
            embedding.weight = head.weight = head.weight if embedding.weight is table else embedding.weight
        modules = model.named_modules()
        replaced = tuple(f"{name}." for name, module in modules if isinstance(module, peft.utils.ModulesToSaveWrapper))
        return {name for name in missing if not name.startswith(replaced)} | set(report.missing_keys)
