"""An experiment file gives what was meant, or a message with the file, the key and the fix."""

import warnings
from pathlib import Path

import pytest
from kit import write
from omegaconf import OmegaConf

import instep

HEADER = "# @package _global_\n"
BODY = "defaults: [digits]\noptimizer:\n  lr: 0.5\n"
FIT = ["fit", "--config-dir", "conf", "experiment=mine", "trainer.accelerator=cpu", "trainer.max_steps=0"]


def save(text, name="experiment/mine.yaml"):
    write(f"conf/{name}", "")
    Path("conf", name).write_bytes(text.encode())


def composed(*overrides):
    return instep.compose(["experiment=mine", *overrides], "conf")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEADER + BODY,
        "# My experiment\n\n" + HEADER + BODY,
        "# @author a b c\n" + HEADER + BODY,
        "---\n" + HEADER + BODY,
        "#@package _global_\n---\n" + BODY + "...\n",
        BODY,
        (HEADER + BODY).replace("\n", "\r\n"),
        (HEADER + BODY).replace(" ", "\u00a0"),
        HEADER + "defaults: [digits]\noptimizer.lr: 0.5",
        HEADER + "defaults: [digits]\noptimizer: adamw\noptimizer.lr: 0.5",
        HEADER + "defaults:\n  - optimizer: adamw\n  - digits\noptimizer: {lr: 0.5}",
    ],
)
def test_a_file_as_people_save_and_type_it_is_the_clean_one(text):
    save(text, "experiment/mine.yml")
    assert OmegaConf.to_container(composed()) == OmegaConf.to_container(instep.compose(["optimizer.lr=0.5"]))
    assert composed("optimizer.lr=0.25").optimizer.lr == 0.25


def test_a_choice_as_a_value_is_the_override_and_the_command_line_still_wins():
    save(BODY + "scheduler: cosine\nlogger: tensorboard\nstrategy: DDP\ncallbacks: None\nscheduler.interval: epoch")
    overrides = ["optimizer.lr=0.5", "scheduler=cosine", "logger=tensorboard", "callbacks=none"]
    for ours, theirs in (([], "ddp"), (["strategy=fsdp"], "fsdp")):
        expected = instep.compose([*overrides, "scheduler.interval=epoch", f"strategy={theirs}"])
        assert OmegaConf.to_container(composed(*ours)) == OmegaConf.to_container(expected)


def test_the_users_own_keys_and_words_stay(main):
    own = "max_epochs: 3\nlr: 0.5\nnotes: 10\u00a0000 km\nbenchmark_name: x\nprecision: 16\nscheduler: mine\n"
    save(
        "defaults: [digits]\n"
        + own
        + "trainer: {max_epochs: '${max_epochs}'}\noptimizer: {lr: '${lr}'}\nname: ${scheduler}"
    )
    save("bits: ${precision}", "model/other.yaml")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        config = composed("trainer.max_epochs=5", "strategy=model_parallel_ddp")
    assert (config.optimizer.lr, config.notes, config.name) == (0.5, "10\u00a0000 km", "mine")


def test_numbers_and_truth_values_in_quotes_are_what_they_say():
    lines = [
        "defaults: [constrained_vae]",
        "seed: '3'",
        "optimizer: {lr: '5e-1', betas: ['0.8', '0.9'], amsgrad: 'false'}",
        "trainer: {max_steps: '0', micro_batch_size: '8', enable_progress_bar: 'False', accelerator: cpu}",
        "constraint: {rate.bound: '8', rate.lr: '0.5'}",
        "model: {model.latent: '4'}",
        "data: {batch_size: '16'}",
        "logger: {csv: {prefix: '7'}}",
    ]
    save("\n".join(lines))
    run = instep.run(composed())
    own, options, rate = run.trainer, run.trainer.optimizers[0].defaults, run.model.constraints["rate"]
    assert (options["lr"], tuple(options["betas"]), options["amsgrad"]) == (0.5, (0.8, 0.9), False)
    assert (own.seed, own.micro_batch_size, own.enable_progress_bar, own.train_dataloader.batch_size) == (
        3,
        8,
        False,
        16,
    )
    assert (rate.bound.item(), rate.lr) == (8, 0.5)
    saved = OmegaConf.load(run.folder / "config.yaml")
    assert (saved.optimizer.lr, saved.model.model.latent, saved.logger.csv.prefix) == (0.5, 4, "7")


ALIASES = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)
)
LINKS = "a0: x\n" + "".join(f"a{n + 1}: {f'${{a{n}}}' * 9}\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("max_steps: 5", ["`max_steps` in", "`trainer.max_steps`"]),
        ("optimiser: {lr: 0.5}", ["`optimiser` in", "Did you mean `optimizer`?"]),
        ("trainr.max_epochs: 3", ["`trainr` in", "Did you mean `trainer`?"]),
        ("trainer: {max_epoch: 3}", ["`trainer.max_epoch` in", "`max_epochs`"]),
        ("trainer: {strategy: ddp}", ["`trainer.strategy` in", "strategy=NAME"]),
        ("optimizer: {lrr: 0.5}", ["`optimizer.lrr` in", "Did you mean `lr`?"]),
        ("optimizer:\n  lr: 0,003", ["`optimizer.lr` in", "'0,003'", "0.003"]),
        ("optimizer:\n  betas: (0.9, 0.99)", ["`optimizer.betas` in", "[0.9, 0.99]"]),
        ("optimizer: {lr: 1}\noptimizer.lr: 2", ["`optimizer.lr` twice"]),
        ("callbacks: {patience: 3}", ["`callbacks.patience` in", "_target_"]),
        ("model: {depth: 3}", ["`model.depth` in"]),
        ("scheduler: cosin", ["no scheduler `cosin`", "Did you mean `cosine`?"]),
        ("seed: ${nothing}", ["`seed` in"]),
        ("seed: ${", ["`seed`"]),
        ("optimizer:\n  lr:0.5", ["`optimizer` is the text", "a colon and a space"]),
        ("optimizer: {_partial_: false}", ["_partial_: true"]),
        ("max_epochs: 3\n# once: ${max_epochs}", ["`trainer.max_epochs`"]),
        ("trainer:\n\tmax_epochs: 1", ["line 4", "not tabs"]),
        ("```", ["line 3", "code fence"]),
        ("seed: 1\nseed: 2", ["duplicate key seed", "'seed: 2'"]),
        (ALIASES, ["limit of 100,000 values"]),
        (LINKS, ["limits of 100,000 values"]),
        ("a: " + "[" * 3000 + "]" * 3000, ["limit of 40 levels"]),
        ("a: &a [*a]", ["limit of 40 levels"]),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), ["limit of 40 levels"]),
        ("#" * (5 << 20), ["4 MiB"]),
    ],
    ids=lambda own: own[:20] if isinstance(own, str) else "",
)
def test_a_mistake_gets_one_message_with_the_file_the_key_and_the_fix(main, text, parts):
    save(f"{HEADER}defaults: [digits]\n{text}\n")
    (message,) = main(*FIT, status=2).err.splitlines()
    assert all(part in message for part in ["conf/experiment/mine.yaml", *parts]), message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0.5", r"`lr` in .*mine.yaml has no effect.* `optimizer.lr`"),
        ("sed: 1", "Did you mean `seed`"),
        ("max_steps: 5", "trainer.max_steps"),  # the script that composes it may read that key itself
        ("model: {a: {b: {c: 1}, b.c: 2}}", "Write `c` under `b:`"),
    ],
)
def test_what_may_be_a_mistake_gets_a_warning(text, message):
    save(f"defaults: [digits]\n{text}\n")
    with pytest.warns(UserWarning, match=message):
        composed()


def test_the_command_line_names_every_key_that_nothing_uses_and_refuses_none_of_the_users_own(main):
    unused = {"epochs": 4, "hidden": 4, "early_stopping": "{patience: 1}", "models": "{a: 1}", "precision": "high"}
    notes = "name: a\ntags: [b]\nbase: &base {max_steps: 1e1}\ntrainer: *base\n"
    listed = "callbacks: [{_target_: lightning.pytorch.callbacks.Timer}]\n"
    save("defaults: [digits]\n" + notes + listed + "".join(f"{key}: {value}\n" for key, value in unused.items()))
    with pytest.warns(UserWarning) as caught:
        assert "finished at step 10" in main(*FIT[:-1]).out
    assert [str(own.message).split("`")[1] for own in caught if "no effect" in str(own.message)] == list(unused)


def test_a_file_that_one_of_ours_hides_or_that_includes_itself_is_named():
    save("lr: 1", "optimizer/adam.yaml")
    with pytest.warns(UserWarning, match="adam.yaml is never read"):
        instep.compose([], "conf")
    save("defaults: [mine]")
    with pytest.raises(instep.ConfigError, match="in a circle"):
        composed()


def test_a_config_at_the_limit_of_depth_composes():
    save(BODY + "own: " + "{a: " * 39 + "1" + "}" * 39)
    assert instep.run(composed("trainer.max_steps=0", "trainer.accelerator=cpu")).folder.is_dir()
