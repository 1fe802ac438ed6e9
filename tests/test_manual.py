"""The manual's examples run, and it lists the public names."""

import re
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, parallel

import octavo
from octavo.kernels.runtime import registry
from octavo.training.trained import _byte_tokenizer
from tests.support.checks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALLEST_LLAMA = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def given(page, request):
    """What the excerpts on a page take for granted. Called anew for each excerpt."""
    if page == "train.md":
        transformers = pytest.importorskip("transformers")
        config = transformers.LlamaConfig(**SMALLEST_LLAMA)
        transformers.LlamaForCausalLM(config).save_pretrained("tuned/model")
        _byte_tokenizer().save_pretrained("tuned/model")
        return {}
    model = nn.Sequential(OrderedDict(norm=nn.LayerNorm(8), up=nn.Linear(8, 8), down=nn.Linear(8, 8)))
    vars(model)["layers"] = [model.up, model.down]
    names = {"torch": torch, "octavo": octavo, "model": model, "batch": torch.ones(2, 8), "step": 3}
    names |= {
        "optimizer": octavo.optim.AdamW(model.parameters()),
        "mesh": request.getfixturevalue("one_rank"),
    }
    tools = (fully_shard, nn.parallel.DistributedDataParallel, Shard)
    return names | vars(parallel) | {tool.__name__: tool for tool in tools}


@pytest.mark.filterwarnings("ignore:Nothing was converted")
@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_choices", {})  # a tuning plan chooses kernels for the whole process
    monkeypatch.setattr(registry, "_resolved", {})
    if page not in ("distributed.md", "train.md", "tuning.md"):
        exec("\n".join(EXAMPLES[page]), {})
        return
    for excerpt in EXAMPLES[page]:
        exec(excerpt, given(page, request))


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in octavo.__all__ if not re.search(rf"(octavo\.|`){name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
