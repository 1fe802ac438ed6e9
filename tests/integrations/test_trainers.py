"""Hugging Face's Trainer, Accelerate and Lightning, and the state that their checkpoints carry."""

import copy
import importlib
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import octavo
from octavo import integrations
from octavo.integrations import RecipeState
from tests.support import layers
from tests.support.checks import ROOT, SAMPLES, assert_all_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch.utils.data)")

TOKENS = torch.randint(50, (24, 9), generator=torch.Generator().manual_seed(0))
OPTIONS = {"overrides": {"*.mlp": "nvfp4"}, "skip": "*.attn.c_proj"}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything(model):
    return model.state_dict() | octavo.scaling_state(model)


def recipes(model):
    return {layer.name: layer.recipe.name for layer in octavo.summary(model).layers if layer.recipe}


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def hf_train(callbacks, model=None, resume=None, model_init=None, **options):
    args = transformers.TrainingArguments(
        "run",
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    model = None if model_init else model or gpt2()
    trainer = transformers.Trainer(
        model, args, train_dataset=data, callbacks=callbacks, model_init=model_init
    )
    trainer.train(resume)
    return trainer.model


@pytest.mark.parametrize(
    ("again", "options"),
    [(False, {}), (True, {"restore_callback_states_from_checkpoint": True}), (True, {"model_init": gpt2})],
)
def test_trainer_resumes_bit_for_bit_from_a_moved_checkpoint(again, options):
    options = options | {"gradient_accumulation_steps": 2}
    unbroken = hf_train([integrations.OctavoCallback("fp8-delayed", **OPTIONS)], **options)
    shutil.move("run/checkpoint-2", "elsewhere")
    callback = (
        integrations.OctavoCallback("fp8-delayed", **OPTIONS) if again else integrations.OctavoCallback()
    )
    resumed = hf_train([callback], resume="elsewhere", **options)
    assert list(recipes(resumed).values()) == ["fp8-delayed", "nvfp4", "nvfp4"]
    assert_all_same(everything(resumed), everything(unbroken))
    assert everything(resumed)["transformer.h.0.attn.c_attn.input_history"].count_nonzero() == 4


def test_trainer_resumes_experts_bit_for_bit_in_a_model_built_from_the_checkpoint():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=3, **sizes)
    unbroken = hf_train([integrations.OctavoCallback("fp8-delayed")], transformers.MixtralForCausalLM(config))
    model = transformers.MixtralForCausalLM.from_pretrained("run/checkpoint-2")
    resumed = hf_train([integrations.OctavoCallback()], model, resume="run/checkpoint-2")
    assert_all_same(everything(resumed), everything(unbroken))


def test_trainer_starts_a_recipe_from_a_plain_checkpoint_and_needs_one_from_somewhere():
    hf_train([])
    with pytest.raises(octavo.OctavoError, match=r"write OctavoCallback\('fp8'\)"):
        hf_train([integrations.OctavoCallback()], resume="run/checkpoint-2")
    assert recipes(hf_train([integrations.OctavoCallback("int8")], resume="run/checkpoint-2"))
    stored = json.loads(Path("run/checkpoint-4/trainer_state.json").read_text())
    assert stored["stateful_callbacks"]["OctavoCallback"]["octavo"]["recipes"][0]["name"] == "int8"


def lightning_fit(plugin, steps, resume=None):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = layers.mlp()

        def training_step(self, x):
            self.dtype_seen = (y := self.net(x)).dtype
            return y.float().square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=steps // 2, accelerator="cpu", plugins=plugin, **quiet)
    module = Module()
    batches = [layers.batch(step) * (1 + step) for step in range(2)]
    trainer.fit(module, torch.utils.data.DataLoader(batches, None), ckpt_path=resume)
    trainer.save_checkpoint(f"{steps}.ckpt")
    return module


@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)])
def test_lightning_resumes_bit_for_bit(precision, dtype):
    pytest.importorskip("lightning")
    plugin = integrations.OctavoPrecision("fp8-delayed", precision=precision, overrides={"net.2": "nvfp4"})
    unbroken = lightning_fit(copy.deepcopy(plugin), 4)
    lightning_fit(plugin, 2)
    assert torch.load("2.ckpt", weights_only=True)["octavo"]["layers"] == {"net.0": 0, "net.2": 1}
    resumed = lightning_fit(integrations.OctavoPrecision(precision=precision), 4, resume="2.ckpt")
    assert_all_same(everything(resumed), everything(unbroken))
    assert resumed.dtype_seen == dtype
    with pytest.raises(octavo.OctavoError, match=r"write OctavoPrecision\('fp8'\)"):
        lightning_fit(integrations.OctavoPrecision(), 2)


def test_accelerate_advances_scales_once_a_step_and_restores_them():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = layers.mlp("fp8-delayed")
    accelerator.register_for_checkpointing(RecipeState(model))
    model, optimizer = accelerator.prepare(model, layers.sgd(model))

    def train(first):
        for step in range(first, first + 4):
            with accelerator.accumulate(model):
                accelerator.backward(model(layers.batch(step) * (9 - step)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return copy.deepcopy(everything(model))

    assert train(0)["0.input_history"].count_nonzero() == 2
    accelerator.save_state("saved")
    expected = train(4)
    accelerator.load_state("saved")
    assert_all_same(train(4), expected)


def sample():
    return json.loads((SAMPLES / "recipe-state-v1.json").read_text())


def test_the_stored_sample_restores_its_recipes_and_scales():
    model = layers.mlp()
    RecipeState(model).load_state_dict(sample())
    assert [model[0].recipe, model[2].recipe] == [
        octavo.recipe("fp8-delayed", history=4),
        octavo.recipe("nvfp4"),
    ]
    state = octavo.scaling_state(model)
    assert state["0.input_history"].tolist() == [2, 3, 0, 0]
    assert (state["0.scales"][0], state["2.backward_stream"][1]) == (pytest.approx(448 / 3), 2)


@pytest.mark.parametrize(
    "options",
    [
        {"fuse": True, "skip": "*.ln_2"},
        {"fuse": True, "exact_activations": True, "overrides": {"lm_head": "int8"}},
    ],
)
def test_a_restore_fuses_the_same_modules_in_the_same_way(options):
    saved, restored = octavo.convert(gpt2(), "fp8-delayed", **options).eval(), gpt2().eval()
    RecipeState(restored).load_state_dict(json.loads(json.dumps(RecipeState(saved).state_dict())))
    gradients = [
        torch.autograd.grad(each(TOKENS, labels=TOKENS).loss, each.parameters()) for each in (saved, restored)
    ]
    assert_all_same(*gradients)
    assert RecipeState(restored).state_dict() == RecipeState(saved).state_dict()
    assert "transformer.h.0.ln_1" in RecipeState(saved).state_dict()["fusion"]["modules"]


def test_a_model_with_other_recipes_keeps_them_and_says_so():
    model = layers.mlp("fp8-delayed")
    with pytest.warns(UserWarning, match=r"ran '0' in fp8-delayed\*, but the model runs it in fp8-delayed"):
        RecipeState(model).load_state_dict(sample())
    assert_all_same(everything(model), everything(layers.mlp("fp8-delayed")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "other"}, "not what RecipeState"),
        ({"version": 3}, "upgrade Octavo"),
        ({"scaling": "AAAA"}, "damaged"),
        ({"scaling": "?"}, "damaged"),
        ({"layers": {"0": 5}}, "damaged"),
        ({"layers": {"1": 0}}, "no convertible layer"),
        ({"layers": {"0": 1, "2": 0}}, "lacks"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(changes, message):
    model = layers.mlp()
    with pytest.raises(octavo.OctavoError, match=message):
        RecipeState(model).load_state_dict(sample() | changes)
    assert repr(model) == repr(layers.mlp())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["fp9"], {}, "Unknown recipe"),
        (["fp8"], {"skips": "a"}, "mean 'skip'"),
        ([], {"skip": "a"}, "needs a recipe"),
    ],
)
def test_bad_options_are_refused_at_once(arguments, options, message):
    with pytest.raises(octavo.OctavoError, match=message):
        integrations.OctavoCallback(*arguments, **options)


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("hf_trainer", "transformers.trainer_callback", "hf"),
        ("lightning_plugin", "lightning.pytorch.plugins.precision", "lightning"),
    ],
)
def test_a_missing_extra_is_named(module, missing, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, f"octavo.integrations.{module}", raising=False)
    with pytest.raises(octavo.OctavoError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"octavo.integrations.{module}")


@pytest.mark.parametrize(
    ("example", "library", "worked"),
    [
        ("hf_trainer", "accelerate", lambda names: octavo.summary(names["resumed"].model).coverage == 1),
        ("accelerate_loop", "accelerate", lambda names: names["losses"][-1] < names["losses"][0] / 2),
        ("peft_lora", "peft", lambda names: names["merged_loss"] < 0.95 * names["losses"][0]),
        ("lightning_trainer", "lightning", lambda names: octavo.summary(names["model"]).coverage == 1),
    ],
)
def test_the_examples_run(example, library, worked):
    pytest.importorskip(library)
    assert worked(runpy.run_path(ROOT / "examples" / f"{example}.py"))
