"""The model jobs in PyTorch: in f32 the tests' expected values, and in bf16 the time to beat.

Rows are in TRL's conversational layout. The peer is tuned. It has no LM head unless the job needs one, and then only
for the responses. On a CPU it pads nothing and runs a long prompt once; on a GPU it batches rows of like length.
"""

import os

import torch
import transformers

LOADERS = {"score": transformers.AutoModelForSequenceClassification, "logprobs": transformers.AutoModelForCausalLM}
# A shorter prompt is cheaper to run again than to cache.
SHARED_FROM = 64
BATCH_TOKENS = 16384


def conversational(pair):
    sides = {side: [{"role": "assistant", "content": pair[side]}] for side in ("chosen", "rejected")}
    return {"prompt": [{"role": "user", "content": pair["prompt"]}], **sides}


def relative_error(found, expected):
    found, expected = (torch.as_tensor(values, dtype=torch.float64) for values in (found, expected))
    assert found.shape == expected.shape, (found.shape, expected.shape)
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


class Peer:
    def __init__(self, job, model, dtype=torch.float32, device="cpu", shares=False, max_length=512):
        self.job, self.device, self.shares, self.max_length = job, device, shares, max_length
        # AutoTokenizer rebuilds some tokenizers by their class's name. This takes the file as it is.
        self.tokenizer = transformers.TokenizersBackend.from_pretrained(model)
        self.model = LOADERS.get(job, transformers.AutoModel).from_pretrained(model, dtype=dtype).to(device).eval()
        if getattr(self.model.config, "attn_logit_softcapping", None):
            # The default attention leaves the cap out.
            self.model.set_attn_implementation("eager")

    @torch.inference_mode()
    def run(self, rows):
        """Each column, as a list with a value for each row that is kept."""
        prepared = [(index, *found) for index, row in enumerate(rows) if (found := self.prepare(row))]
        states = self.batched([texts for _, texts, _ in prepared]) if self.device != "cpu" else None
        results = []
        for position, (index, texts, q) in enumerate(prepared):
            own = states[position] if states else self.one_row(texts)
            results.append({"row": index} | getattr(self, self.job)(texts, q, own))
        plain = lambda value: value.tolist() if torch.is_tensor(value) else value  # noqa: E731
        return {name: [plain(result[name]) for result in results] for name in results[0]}

    def encode(self, messages, after="", **options):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return self.tokenizer.encode(text + after, add_special_tokens=False)

    def prepare(self, row):
        """The texts' ids, and the position that the job reads from."""
        prompt, responses = row["prompt"], row.get("responses") or [row["chosen"], row["rejected"]]
        opening = self.encode(prompt, add_generation_prompt=True)
        if self.job == "similarity":
            texts = [self.encode(prompt, side[0]["content"], add_generation_prompt=True) for side in responses]
            texts = [text[: self.max_length] for text in texts]
            return (texts, len(opening)) if min(map(len, texts)) > len(opening) else None
        texts = [self.encode(prompt + response) for response in responses]
        if self.job == "embed":
            # This holds for templates that close a user's turn with EOS.
            return texts, max(at for at, token in enumerate(opening) if token == self.tokenizer.eos_token_id)
        return texts, len(os.path.commonprefix([opening, *texts]))

    def one_row(self, texts):
        body, shared = self.model.base_model, len(os.path.commonprefix([text[:-1] for text in texts]))
        if not self.shares or shared < SHARED_FROM:
            return [body(torch.tensor([text]), use_cache=False).last_hidden_state[0] for text in texts]
        cache = transformers.DynamicCache()
        states = [body(torch.tensor(texts[:1]), cache=cache).last_hidden_state[0]]
        for text in texts[1:]:
            cache.crop(shared - cache.get_seq_length())
            own = body(torch.tensor([text[shared:]]), cache=cache).last_hidden_state[0]
            states.append(torch.cat([states[0][:shared], own]))
        return states

    def batched(self, rows):
        """Padding on the right needs no mask, which leaves PyTorch free to use flash attention."""
        waiting = sorted((len(text), i, k) for i, texts in enumerate(rows) for k, text in enumerate(texts))
        states = [[None] * len(texts) for texts in rows]
        # LongRoPE picks its factors by the batch's width, so a long neighbour would change a text's values.
        most_texts = 1 if "longrope" in self.model.config.to_json_string() else BATCH_TOKENS
        while waiting:
            width = waiting[-1][0]
            batch = [waiting.pop() for _ in range(min(len(waiting), most_texts, max(1, BATCH_TOKENS // width)))]
            ids = torch.tensor([rows[i][k] + [0] * (width - length) for length, i, k in batch]).to(self.device)
            hidden = self.model.base_model(ids, use_cache=False).last_hidden_state
            for (length, i, k), own in zip(batch, hidden, strict=True):
                states[i][k] = own[:length]
        return states

    def similarity(self, texts, q, states):
        (chosen, n), (rejected, m) = ((own[q - 1 :].double().sum(0), len(own) - q + 1) for own in states)
        return {
            "ches": chosen @ (rejected - chosen),
            "ln_ches": chosen / n @ (rejected / m - chosen / n),
            "last_hidden_inner_product": states[0][-1].double() @ states[1][-1].double(),
        }

    def embed(self, texts, gate, states):
        last, gating = (torch.stack([own[at] for own in states]).float() for at in (-1, gate))
        return {"embeddings": last, "prompt_embeddings": gating}

    def score(self, texts, q, states):
        return {"scores": self.model.score(torch.stack([own[-1] for own in states])).float().squeeze(1)}

    def logprobs(self, texts, q, states):
        cap, sums = getattr(self.model.config, "final_logit_softcapping", None), []
        for text, own in zip(texts, states, strict=True):
            logits = self.model.get_output_embeddings()(own[q - 1 : -1]).float()
            logits = logits / getattr(self.model.config, "logits_scaling", 1)
            logits = cap * (logits / cap).tanh() if cap else logits
            sums.append(
                -torch.nn.functional.cross_entropy(logits, own.new_tensor(text[q:], dtype=int), reduction="sum")
            )
        return {"logprobs": torch.stack(sums)}


@torch.no_grad()
def whole_forward(model, folder, rows):
    """`logprobs` from the model's own `forward`, with the tokenizer of `folder`."""
    peer = Peer("logprobs", folder)
    sums = []
    for texts, start in map(peer.prepare, rows):
        logits = [model(torch.tensor([text])).logits[0, start - 1 : -1] for text in texts]
        pairs = zip(logits, texts, strict=True)
        sums.append([float(own.log_softmax(-1)[range(len(own)), text[start:]].sum()) for own, text in pairs])
    return {"logprobs": sums}
