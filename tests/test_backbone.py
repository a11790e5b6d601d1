import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file

from cilbench import CilbenchError
from cilbench.backbone import attachments
from cilbench.backbone.forward import Attachment, forward_block, forward_vit
from cilbench.backbone.vit import Backbone
from cilbench.backbone.weights import _load_from_file, load_vit, resolve_backbone
from cilbench.experiment.plan import resolve_spec_backbone
from cilbench.runtime import onednn
from cilbench.runtime.device import Runtime
from cilbench.runtime.dropout import Dropout

VARIANTS = {
    "augreg": {},
    "dinov2": {"init_values": 0.5},
    "clip": {"pre_norm": True, "act_layer": "quick_gelu"},
    "registers": {"reg_tokens": 2, "no_embed_class": True},
}


@pytest.fixture
def pixels():
    torch.manual_seed(0)
    return torch.rand(3, 3, 32, 32)


@pytest.mark.parametrize("variant", VARIANTS)
def test_forward_vit_matches_timm(variant, pixels):
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=0, **VARIANTS[variant]).eval()
    torch.testing.assert_close(forward_vit(vit, pixels, Attachment()), vit(pixels), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("token_slice", [slice(None), slice(1, 3)])
def test_forward_block_matches_timm_on_selected_tokens(backbone, token_slice):
    torch.manual_seed(0)
    block, tokens = load_vit(backbone.card).blocks[1], torch.randn(3, 5, backbone.width)
    output, attention = forward_block(block, 1, tokens, Attachment(), token_slice, materialize=True)
    torch.testing.assert_close(output, block(tokens)[:, token_slice], atol=1e-5, rtol=1e-4)
    assert attention.probabilities.shape == (3, block.attn.num_heads, output.shape[1], 5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_frozen_backbone_matches_timm_features_and_gradients(backbone, pixels, precision, tolerance):
    runtime, reference_model = Runtime.from_options("cpu", precision), load_vit(backbone.card)
    pixels.requires_grad_()
    with runtime.autocast():
        actual = Backbone(backbone.card, runtime)(pixels)
    reference = reference_model(pixels)
    assert torch.dist(actual, reference) < tolerance * reference.norm()
    gradient, expected_gradient = (torch.autograd.grad(output[:, 0].sum(), pixels)[0] for output in (actual, reference))
    assert torch.dist(gradient, expected_gradient) < tolerance * expected_gradient.norm()


@pytest.mark.skipif(torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="Weight packing requires x86-64")
def test_packed_linear_matches_nn_linear():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(24, 40).requires_grad_(False), torch.randn(2, 5, 24, requires_grad=True)
    packed = onednn.PackedLinear(layer)
    torch.testing.assert_close(packed.forward_gelu(x.detach()), torch.nn.functional.gelu(layer(x)))
    torch.testing.assert_close(*(torch.autograd.grad(module(x).square().sum(), x) for module in (packed, layer)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="Requires oneDNN")
@pytest.mark.parametrize(
    ("cpu_name", "has_avx512", "is_packed"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False)],
)
def test_fp32_weights_are_packed_only_on_amd_with_avx512(monkeypatch, cpu_name, has_avx512, is_packed):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu_name, "avx512_f": has_avx512})
    onednn.freeze_model(model := torch.nn.Sequential(torch.nn.Linear(8, 8)), Runtime.from_options("cpu", "fp32"))
    assert isinstance(model[0], onednn.PackedLinear) == is_packed


def test_parallel_adapter_is_initially_identity_and_reads_input_before_layer_norm(backbone, pixels):
    adapter, vit = attachments.ParallelAdapter(backbone.card, 4).eval(), load_vit(backbone.card)
    torch.testing.assert_close(backbone(pixels, adapter), backbone(pixels))
    for weight in adapter.parameters():
        torch.nn.init.normal_(weight)
    x = vit._pos_embed(vit.patch_embed(pixels))
    for block, (down, _, _, up) in zip(vit.blocks, adapter.blocks, strict=True):
        h = x + block.attn(block.norm1(x))
        x = h + block.mlp(block.norm2(h)) + 0.1 * up(down(h).relu())
    torch.testing.assert_close(backbone(pixels, adapter), vit.norm(x)[:, 0], atol=1e-4, rtol=1e-4)


def test_scale_and_shift_is_applied_after_every_layer(backbone, pixels):
    ssf, vit = attachments.ScaleAndShift(backbone.card), load_vit(backbone.card)
    layers = {"patch": vit.patch_embed, "norm": vit.norm}
    for index, block in enumerate(vit.blocks):
        layers_by_name = {name.rpartition(".")[2]: layer for name, layer in block.named_modules()}
        layers |= {f"{index}_{site}": layers_by_name[site] for site in ("norm1", "qkv", "proj", "norm2", "fc1", "fc2")}
    for site, layer in layers.items():
        layer.register_forward_hook(lambda _, __, x, site=site: x * ssf.scale[site] + ssf.shift[site])
    with torch.no_grad():  # Without gradients, fusing fc1 and GELU would skip the fc1 site.
        torch.testing.assert_close(backbone(pixels, ssf), vit(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("deep", [False, True])
def test_visual_prompts_are_replaced_per_block_only_if_deep(backbone, pixels, deep):
    vpt, vit = attachments.VisualPrompts(backbone.card, 2, deep=deep), load_vit(backbone.card)
    torch.nn.init.normal_(vpt.prompts)
    x = torch.cat([vit._pos_embed(vit.patch_embed(pixels)), vpt.prompts[0].expand(3, -1, -1)], 1).detach()
    for index, block in enumerate(vit.blocks):
        if deep:
            x[:, -2:] = vpt.prompts[index]
        x = block(x)
    torch.testing.assert_close(backbone(pixels, vpt), vit.norm(x)[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_zeroes_expected_fraction_and_rescales(probability):
    torch.manual_seed(0)
    ones, dropout = torch.ones(50_001, 7), Dropout(probability)
    output = dropout(ones)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert (output == 0).float().mean(0).tolist() == pytest.approx([probability] * 7, abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


def test_fingerprint_depends_on_model_args_but_not_on_path(vit_file, tmp_path):
    copy_path = shutil.copytree(vit_file.parent, tmp_path / "copy") / vit_file.name
    assert resolve_backbone(str(copy_path)).fingerprint == resolve_backbone(str(vit_file)).fingerprint
    config = json.loads(copy_path.with_name("config.json").read_text())
    config["model_args"]["num_heads"] = 4
    copy_path.with_name("config.json").write_text(json.dumps(config))
    modified, original = resolve_backbone(str(copy_path)), resolve_backbone(str(vit_file))
    assert modified.fingerprint != original.fingerprint
    assert [load_vit(model_card).blocks[0].attn.num_heads for model_card in (modified, original)] == [4, 2]


@pytest.mark.parametrize(
    ("modify_state", "message"),
    [
        (lambda state: {f"backbone.{key}": value for key, value in state.items()}, "missing keys cls_token"),
        (lambda state: {key: value for key, value in state.items() if key != "norm.bias"}, r"missing keys norm\.bias"),
        (lambda state: state | {"blocks.0.ls1.gamma": torch.ones(32)}, "unexpected keys blocks"),
    ],
)
def test_weights_file_with_missing_or_unexpected_keys_is_rejected(vit_file, tmp_path, modify_state, message):
    copy_path = shutil.copytree(vit_file.parent, tmp_path / "copy") / "other.pth"
    torch.save(modify_state(load_file(vit_file)), copy_path)
    with pytest.raises(CilbenchError, match=message):
        resolve_backbone(str(copy_path))


def test_run_spec_resolves_its_preprocessing_among_cards_with_equal_weights(run_method, vit_file, tmp_path):
    for mean in (0.1, 0.9):
        copy_path = shutil.copytree(vit_file.parent, tmp_path / str(mean))
        config = json.loads((copy_path / "config.json").read_text()) | {"pretrained_cfg": {"mean": [mean] * 3}}
        (copy_path / "config.json").write_text(json.dumps(config))
        assert (
            resolve_spec_backbone(run_method("simplecil", backbone=copy_path / vit_file.name).spec)[1].mean
            == (mean,) * 3
        )


@pytest.mark.parametrize(
    ("stem", "preprocess_config"),
    [
        ("vit_tiny_patch16_224", {"pretrained_cfg": {"mean": [0.25] * 3}}),
        ("vit_tiny_patch16_224.augreg_in21k", {"mean": [0.25] * 3}),
        ("vit_small_patch16_224", {"pretrained_cfg": {"mean": [0.25] * 3}}),
    ],
)
def test_config_json_overrides_architecture_in_file_name(vit_file, tmp_path, stem, preprocess_config):
    config = json.loads(vit_file.with_name("config.json").read_text()) | preprocess_config
    (tmp_path / "config.json").write_text(json.dumps(config))
    model_card = resolve_backbone(str(shutil.copy(vit_file, tmp_path / f"{stem}.safetensors")))
    assert (load_vit(model_card).blocks[0].attn.num_heads, model_card.native.mean) == (2, (0.25,) * 3)


@pytest.mark.parametrize("config", [{"architecture": "vit_small_patch16_224"}, {"model_type": "bert"}])
def test_config_json_of_another_model_is_not_applied(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    torch.save(timm.create_model("test_vit", num_classes=0).state_dict(), tmp_path / "test_vit.pth")
    assert _load_from_file(tmp_path / "test_vit.pth").model.pretrained_cfg["architecture"] == "test_vit"


def test_download_failure_suggests_a_weights_file(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("timm.models._builder.load_pretrained", raise_connection_error)
    with pytest.raises(CilbenchError, match=r"(?s)Could not download.*--backbone vit_tiny"):
        resolve_backbone("tiny")


@pytest.mark.parametrize(
    ("name", "message"),
    [("in22k", "Did you mean 'in21k'"), ("resnet18", "not a plain ViT"), ("x.pth", "x.pth does not exist")],
)
def test_invalid_backbone_is_rejected(name, message):
    with pytest.raises(CilbenchError, match=message):
        resolve_backbone(name)
