import functools
import os
import signal
import subprocess

os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}

import checkpoints
import pytest
import tokenizers
import transformers
from binary import BINARY

# A shell starts background jobs with Ctrl-C ignored, and Python then installs no handler.
signal.signal(signal.SIGINT, signal.default_int_handler)

LLAMA_2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Runs the binary, and checks its exit code."""

    def run(*words, code=0, env=None, **options):
        command, environment = [BINARY, *map(str, words)], os.environ | (env or {})
        done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
        assert done.returncode == code, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a small random checkpoint."""

    @functools.cache
    def folder(architecture="llama", labels=None, **settings):
        head = {"loader": transformers.AutoModelForSequenceClassification, "num_labels": labels} if labels else {}
        return checkpoints.save(checkpoints.small(architecture, **head, **settings), tmp_path_factory.mktemp("model"))

    return folder


@pytest.fixture(scope="session")
def model(small):
    return small()


@pytest.fixture(scope="session")
def tokenizer(model):
    return transformers.TokenizersBackend.from_pretrained(model)


@pytest.fixture(scope="session")
def llama2(tmp_path_factory):
    """A model whose tokenizer is built as Llama 2's is: it adds BOS, and puts a space before each text."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=690, special_tokens=["<unk>", "<s>", "</s>", *fallback])
    core.train_from_iterator(checkpoints.example_texts(), trainer)
    core = tokenizers.Tokenizer(core.model)
    core.add_special_tokens(["<unk>", "<s>", "</s>"])
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    core.normalizer = tokenizers.normalizers.Sequence(steps)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": LLAMA_2_TEMPLATE}
    tokenizer = transformers.TokenizersBackend(tokenizer_object=core, **named)
    return checkpoints.save(checkpoints.small("llama"), tmp_path_factory.mktemp("Llama-2"), tokenizer)


@pytest.fixture
def pairs():
    return checkpoints.example_pairs()
