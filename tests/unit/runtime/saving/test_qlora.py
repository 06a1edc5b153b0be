# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A model with 4-bit weights resumes under the default, strict, load."""

import importlib.util

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from unit.common import DistributedTest
from unit.oracle import device, engine_config, random_batch, saved, sgd_engine, tiny_model
from unit.runtime.sequence_parallel.scripts import with_lora


def qlora_engine(folder, stage, scale=1.0, targets=("q_proj", ), **options):
    base = tiny_model("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    base.model.layers[0].mlp.up_proj.weight.data *= scale
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.float32, **options)
    model = AutoModelForCausalLM.from_pretrained(saved(base, folder), quantization_config=config, device_map=device())
    model = with_lora(model, target_modules=list(targets))
    assert isinstance(model.model.model.layers[0].self_attn.q_proj, peft.tuners.lora.Linear4bit)
    return sgd_engine(model.train(), engine_config(stage), lr=0.1)


def step(engine):
    engine.backward(loss := engine(**random_batch(0)).loss)
    engine.step()
    return loss.item()


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
@pytest.mark.parametrize("stage", [2, 3])
class TestQlora(DistributedTest):

    @pytest.mark.parametrize("scale, nested", [(1.0, True), (3.0, False)])
    def test_resumes_with_the_checkpoints_scales(self, tmp_path, stage, scale, nested):
        engine = qlora_engine(tmp_path / "first", stage, bnb_4bit_use_double_quant=nested)
        first = step(engine)
        engine.save_checkpoint(tmp_path)
        resumed = qlora_engine(tmp_path / "second", stage, scale, bnb_4bit_use_double_quant=nested)
        resumed.load_checkpoint(tmp_path)
        assert first != step(resumed) == step(engine)

    @pytest.mark.parametrize("change, complaint", [
        (dict(bnb_4bit_quant_type="nf4"), "Unexpected key.*bitsandbytes__fp4"),
        (dict(scale=3.0), "up_proj.weight.quant_state.* differs"),
        (dict(targets=["q_proj", "v_proj"]), "Missing key.*v_proj"),
    ])
    def test_real_mismatches_are_refused(self, tmp_path, stage, change, complaint):
        qlora_engine(tmp_path / "first", stage, bnb_4bit_use_double_quant=True).save_checkpoint(tmp_path)
        other = qlora_engine(tmp_path / "second", stage, bnb_4bit_use_double_quant=True, **change)
        with pytest.raises(Exception, match=complaint):
            other.load_checkpoint(tmp_path, load_module_only=True)
