"""Models of transformers: their files, their plans for tensor parallelism, and the experiment `finetune_lm`."""

import json
import math
from pathlib import Path

import pytest
import torch
from kit import assert_same, plain, trainer
from large_kit import Tiny, empty, texts

import instep
from instep.examples.texts import IGNORED, Texts
from instep.strategies import FSDP

pytestmark = pytest.mark.extras

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
KINDS = {
    "llama": {"intermediate_size": 32, "num_key_value_heads": 2, "tie_word_embeddings": True, "attention_dropout": 0.0},
    "qwen3": {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 4},
    "gpt_neox": {"intermediate_size": 32},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}


def built(kind, vocabulary=12, **options):
    import transformers

    ids = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **ids, **SIZES, **KINDS[kind] | options)
    return transformers.AutoModelForCausalLM.from_config(config).double()


def opened(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)


class Causal(Tiny):
    def __init__(self, kind, **options):
        instep.Module.__init__(self)
        self.net = built(kind, **options)

    def errors(self, ids):
        logits = self.net(input_ids=ids[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:], reduction="none").mean(1)


class Loaded(Causal):
    def initial_weights(self):
        return {"net": "saved"}

    def on_train_end(self):
        with self.trainer.whole_model():
            if self.trainer.is_global_zero:
                self.net.save_pretrained("from_hook")


@pytest.mark.filterwarnings("error:`initial_weights`")
@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"tensor_parallel": 2}), ("qwen3", {"tensor_parallel": 2}), ("gpt2", {"replicas": 2}), ("gpt_neox", {})],
)
def test_a_saved_model_trains_on_a_mesh_and_from_pretrained_opens_the_result(kind, options, main):
    whole = Causal(kind)
    (whole.net.transformer if kind == "gpt2" else whole.net).save_pretrained("saved", max_shard_size="9KB")
    blocks = [whole.net._no_split_modules.copy().pop()]
    strategy = FSDP(blocks, activation_checkpointing=blocks, **options)
    trainer(strategy, 4, gradient_clip_val=0.5, enable_checkpointing=True).fit(model := empty(Loaded, kind), texts())
    # Its norms compute in float32, where a sum in another order may round differently.
    assert_same(model, expected := plain(whole, texts(), clip=0.5), tolerance=1e-10 if kind != "qwen3" else 1e-7)
    main("export", "checkpoints/last.ckpt", "exported", "--submodule", "net", "--shard-gb", "1e-5")
    for folder in ("exported", "from_hook"):
        assert_same(opened(folder), model.net, tolerance=0)
    assert opened("exported")(texts().dataset).logits.shape == expected.net(texts().dataset).logits.shape


def test_heads_that_do_not_divide_and_a_model_without_a_plan_are_refused():
    with pytest.raises(instep.ConfigError, match=r"num_key_value_heads is 2, and 2 / 4 = 0.5. Choose from: 1, 2\."):
        trainer(FSDP(tensor_parallel=4), 4).fit(Causal("llama"), texts())
    with pytest.raises(instep.ConfigError, match="no plan of its own"):
        trainer(FSDP(tensor_parallel=2), 2).fit(Causal("gpt2"), texts())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_its_own_initialisation_and_attention_dropout_are_the_same_on_a_mesh(attention):
    options = {"attention_dropout": 0.3, "attn_implementation": attention}
    trainer(max_epochs=0).fit(start := empty(Causal, "llama", **options), texts())
    assert start.net.model.layers[0].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.1)
    trainer(exact_noise=True).fit(start, texts())
    trainer(FSDP(tensor_parallel=2), 2, exact_noise=True).fit(model := empty(Causal, "llama", **options), texts())
    assert_same(model, start)


@pytest.fixture
def small_model():
    """A folder with a GPT-2, and a tokeniser that takes each character by itself."""
    import tokenizers
    import transformers

    letters = ["<end>", *map(chr, range(10, 127)), "é"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({own: n for n, own in enumerate(letters)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' * add_generation_prompt }}"
    )
    tokenizer.save_pretrained("small")
    built("gpt2", len(letters)).float().save_pretrained("small")
    Path("small/generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    return tokenizer


@pytest.mark.parametrize("rank", [0, 4])
def test_finetune_lm_lowers_the_perplexity_and_exports_what_it_has_learnt(small_model, rank):
    lines = [json.dumps({"text": "the cat sat on the mat. " * (1 + number % 3)}) for number in range(40)]
    Path("train.jsonl").write_text("\n".join(lines))
    Path("val.txt").write_text("the cat sat on the mat. ")
    overrides = ["experiment=finetune_lm", "model.name=small", "data.path=train.jsonl", "data.val_path=val.txt"]
    overrides += [f"model.lora_rank={rank}", "data.max_length=32", "optimizer.lr=0.02", "trainer.max_epochs=3"]
    overrides += ["trainer.accelerator=cpu", "trainer.precision=64-true", "+optimizer.eps=1e-5"]
    result = instep.run(instep.compose([*overrides, "strategy=fsdp", "trainer.devices=3"]))
    assert_same(result.model, instep.run(instep.compose(overrides)).model)
    ids = torch.tensor([small_model("the cat sat on the mat. <end>").input_ids])
    before, after = (
        math.exp(opened(own)(ids, labels=ids).loss.item()) for own in ("small", result.folder / "exported")
    )
    assert result.metrics["val/perplexity"] == pytest.approx(after, rel=1e-4)
    assert after < (0.9 if rank else 0.2) * before
    assert (result.folder / "exported/tokenizer.json").exists()
    assert opened(result.folder / "exported").generation_config.eos_token_id == [0, 7]


def test_files_as_people_save_them_and_what_is_learnt_of_each_kind_of_line(small_model):
    def learnt(name, content):
        Path(name).write_bytes(content)
        rows = Texts("small", name, val_fraction=0, max_length=5).train.dataset
        tokens = [own for row in range(len(rows)) for own in rows[row]["labels"][1:].tolist() if own != IGNORED]
        return "".join(small_model.convert_ids_to_tokens(tokens)), tokens.count(0)

    assert learnt("a.txt", "\ufeffcafé\r\nau <end> lait".encode()) == ("afé\nau <end> lait<end>", 1)
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    records = [{"prompt": "1+1=", "completion": "2"}, {"messages": chat * 2}, {"text": "abc"}]
    assert learnt("a.jsonl", "\r\n\r\n".join(map(json.dumps, records)).encode())[0] == "2<end>yo<end>yo<end>bc<end>"
    for name, content, message in [
        ("b.txt", "café".encode("utf-16"), "not UTF-8"),
        ("e.txt", "cafe".encode("utf-16-le"), "as UTF-16 does"),
        ("b.jsonl", b'{"text": "a b"}\n{"text": "a",}', "Line 2 of b.jsonl is not JSON"),
        ("c.jsonl", b'{"body": "a"}', "has the keys body.*data.field"),
        ("d.txt", b" \n", "leaves none to train on"),
    ]:
        with pytest.raises(instep.ConfigError, match=message):
            learnt(name, content)
    Path("folder/.ipynb_checkpoints").mkdir(parents=True)
    for name in ("folder/a.txt", "folder/.ipynb_checkpoints/a.txt"):
        Path(name).write_text("abc")
    assert len(Texts("small", "folder", val_fraction=0).train) == 1
    assert len(Texts("small", "a.txt", max_length=2).val) == 1


class Widened(Causal):
    def __init__(self):
        super().__init__("llama")
        self.net.resize_token_embeddings(16, mean_resizing=False)


def test_embeddings_that_were_resized_without_weights_are_planned_and_train_alike_under_fsdp():
    torch.manual_seed(0)
    whole = Widened()
    plan = trainer().plan(empty(Widened), texts(), strategy="ddp", devices=2, only=True)
    assert plan.estimates[0].memory.weights >= sum(own.nbytes for own in whole.parameters())
    trainer("fsdp").fit(model := empty(Widened), texts())
    assert model.net.lm_head.weight.shape == (16, 16)
    assert model.net.lm_head.weight is model.net.model.embed_tokens.weight
    trainer().fit(expected := empty(Widened), texts())
    assert_same(model, expected)
