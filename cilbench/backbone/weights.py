"""Loading of backbone weights from the Hugging Face Hub or from a file, and their cache.

Importing timm and hashing a ViT take longer than a whole run on cached features. The first use of a backbone
therefore writes its weights and its model card to the cache directory. Later runs read only the card, and need no
network access.
"""

import json
import math
import re
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
lazy import timm
lazy from timm.data import resolve_model_data_config
lazy from timm.models.vision_transformer import checkpoint_filter_fn

from cilbench.backbone.aliases import BACKBONE_ALIASES, WEIGHT_SUFFIXES
from cilbench.backbone.architecture import ViT, check_vit_architecture, get_vit_dimensions
from cilbench.backbone.card import ModelCard
from cilbench.data.transforms import Preprocess
from cilbench.errors import CilbenchError, format_truncated_list, make_unknown_name_error, reraise_resource_error
from cilbench.filesystem import acquire_lock, get_cache_directory, hash_json, write_atomic
from cilbench.progress import log_message
from cilbench.runtime.device import preserve_rng_state
from cilbench.runtime.serialization import CorruptFileError, hash_tensors, load_tensors, save_tensors

# While this is True, `load_vit` reads no file and returns the model on the meta device.
skip_weight_loading = ContextVar("skip_weight_loading", default=False)

_PREPROCESS_KEYS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")


class _LoadedModel(NamedTuple):
    name: str
    model: ViT
    model_args: dict[str, Any]


def resolve_backbone(backbone: str) -> ModelCard:
    """Return a backbone's model card, caching the card and the weights on first use.

    Args:
        backbone: An alias, a timm model name, or the path of a weights file.
    """
    name = BACKBONE_ALIASES.get(backbone.lower(), backbone)
    weights_path = Path(name).expanduser()
    is_local = weights_path.suffix in WEIGHT_SUFFIXES
    if is_local and not weights_path.is_file():
        raise CilbenchError(f"The weights file {weights_path} does not exist.")
    if is_local:
        config_signature = _get_file_signature(weights_path.with_name("config.json"))
        key = hash_json([_get_file_signature(weights_path), config_signature])
        if config_signature:  # Cards cached under the plain key may have been built without config.json.
            key = hash_json(key, "config.json", _has_other_weights(weights_path))
    else:
        key = hash_json(name)
    card_path = get_cache_directory() / "backbones" / f"{key}.json"
    with acquire_lock("backbone", key, description=f"loading {name}"):
        if not (model_card := _read_card(card_path)):
            with preserve_rng_state():  # timm initializes the weights randomly before loading them.
                model_card = _cache_weights(*(_load_from_file(weights_path) if is_local else _load_from_hub(name)))
            write_atomic(card_path, model_card.model_dump_json(indent=1))
        return model_card


def find_cached_cards(fingerprint: str) -> list[ModelCard]:
    """Return the cached model cards with this `fingerprint`. They may differ in `name` and `native`."""
    model_cards = map(_read_card, sorted((get_cache_directory() / "backbones").glob("*.json")))
    return [model_card for model_card in model_cards if model_card and model_card.fingerprint == fingerprint]


def resolve_by_fingerprint(name: str, fingerprint: str, override: str | None = None) -> ModelCard:
    """Return the model card of the exact weights that a result or an exported model records.

    Args:
        name: The recorded backbone name. It is downloaded if it is a timm name and the weights are not cached.
        fingerprint: The recorded fingerprint. Weights with any other raise CilbenchError.
        override: The value of --backbone. If set, it is used instead of the cache and `name`.
    """
    if not override and (cached_cards := find_cached_cards(fingerprint)):
        return cached_cards[0]
    hint = "Pass the weights file that the model was trained with as --backbone."
    # `name` comes from an untrusted file, so it may select a timm model but never a local path.
    if not override and not (re.fullmatch(r"\w+\.\w+", name) and Path(name).suffix not in WEIGHT_SUFFIXES):
        raise CilbenchError(f"The backbone {name} is not in the cache directory.\n{hint}")
    if (model_card := resolve_backbone(override or name)).fingerprint != fingerprint:
        raise CilbenchError(
            f"The weights of {override or name} differ from those of the model's backbone, {name}: "
            f"expected fingerprint {fingerprint}, got {model_card.fingerprint}.\n{hint}"
        )
    return model_card


def load_vit(model_card: ModelCard) -> ViT:
    """Return a new timm model with the cached weights of `model_card`, in fp32 on the CPU."""
    create_model = timm.create_model  # Resolves the lazy import before the meta device becomes the default.
    # The model is loaded on first use, which must not advance the RNG of the stage that happens to be running.
    with preserve_rng_state(), torch.device("meta"):
        vit = create_model(model_card.architecture, num_classes=0, **model_card.arguments)
    vit.head = torch.nn.Identity()
    if skip_weight_loading.get():
        return vit
    weights_path = _get_weights_path(model_card)
    try:
        state_dict, _ = load_tensors(weights_path)
    except CorruptFileError as error:
        weights_path.unlink(missing_ok=True)
        raise CilbenchError(f"{error}\nRun the command again to reload the backbone from its source.") from error
    vit.load_state_dict(state_dict, assign=True)
    return vit


def _read_card(path: Path) -> ModelCard | None:
    try:
        model_card = ModelCard.model_validate_json(path.read_bytes())
    except FileNotFoundError, ValidationError:
        return None
    return model_card if _get_weights_path(model_card).exists() else None


def _get_weights_path(model_card: ModelCard) -> Path:
    return get_cache_directory() / "backbones" / f"{model_card.fingerprint}.safetensors"


def _get_file_signature(path: Path) -> tuple[str, int, int] | None:
    return (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _load_from_hub(name: str) -> _LoadedModel:
    tagged_names = timm.list_pretrained()
    if name not in tagged_names and name not in timm.list_models(pretrained=True, include_tags=False):
        hint = f"Use {', '.join(BACKBONE_ALIASES)}, the timm name of a ViT, or a weights file."
        raise make_unknown_name_error("backbone", name, [*BACKBONE_ALIASES, *tagged_names], hint)
    with torch.device("meta"):
        meta_model: ViT = timm.create_model(name, num_classes=0)
    check_vit_architecture(name, meta_model)
    name = "{architecture}.{tag}".format(**meta_model.pretrained_cfg)
    log_message(f"Fetching {name}")
    try:
        return _LoadedModel(name, timm.create_model(name, pretrained=True, num_classes=0), {})
    except Exception as error:  # The Hub client's exceptions have no common base class.
        reraise_resource_error(error)
        raise CilbenchError(
            f"Could not download {name} from huggingface.co, and it is not cached ({type(error).__name__}).\n"
            f"Retry with network access, or download it on another machine and pass --backbone {name}.safetensors."
        ) from error


def _load_from_file(path: Path) -> _LoadedModel:
    # Tensor shapes do not determine the head count, activation or normalization, so the architecture must be named.
    if not timm.is_model(path.stem) and not path.with_name("config.json").exists():
        raise CilbenchError(
            f"Cannot determine the architecture of {path}.\n"
            f"Name the file after its timm model ({BACKBONE_ALIASES['in21k']}{path.suffix}), "
            "or put timm's config.json in the same directory."
        )
    try:
        config = _read_model_config(path)
        model_args = config.get("model_args", {})
        # Early timm releases wrote the preprocessing keys at the top level.
        overlay = config.get("pretrained_cfg") or {key: config[key] for key in _PREPROCESS_KEYS if key in config}
        model = timm.create_model(config["architecture"], pretrained_cfg_overlay=overlay, num_classes=0, **model_args)
        _load_checkpoint(model, path)
    except Exception as error:  # Each file format raises its own exception types.
        reraise_resource_error(error)
        error_message = " ".join(str(error).split())[:160]
        raise CilbenchError(
            f"{path} does not match the timm model given by its file name or config.json: {error_message}"
        ) from error
    check_vit_architecture(str(path), model)
    if path.stem not in ("model", "pytorch_model"):
        return _LoadedModel(path.stem, model, model_args)
    tag = overlay.get("tag")  # Present in a download from the Hub.
    return _LoadedModel(f"{config['architecture']}.{tag}" if tag else path.absolute().parent.name, model, model_args)


def _read_model_config(path: Path) -> dict[str, Any]:
    """Return the timm config of the weights file `path`. config.json has priority over the file name."""
    config_path = path.with_name("config.json")
    config: dict[str, Any] = json.loads(config_path.read_bytes()) if config_path.exists() else {}
    if not timm.is_model(path.stem):
        return config
    if "architecture" not in config:  # The file is missing, or belongs to another library.
        return {"architecture": path.stem}
    architecture, _, tag = path.stem.partition(".")
    config_architecture, _, config_tag = config["architecture"].partition(".")
    config_tag = config_tag or (config.get("pretrained_cfg") or {}).get("tag")
    if architecture == config_architecture and (not tag or not config_tag or tag == config_tag):
        return config | {"architecture": path.stem} if tag else config  # The tag selects the default preprocessing.
    # A config.json that names a different model describes the other weights in the directory, if there are any.
    return {"architecture": path.stem} if _has_other_weights(path) else config


def _has_other_weights(path: Path) -> bool:
    return any(other.suffix in WEIGHT_SUFFIXES and other.stem != path.stem for other in path.parent.iterdir())


def _load_checkpoint(model: ViT, path: Path) -> None:
    """Load every parameter of `model` from `path`. Of the unexpected keys, only those of the encoder are errors."""
    for parameter in model.parameters():  # NaN marks the parameters that the file does not set.
        parameter.detach().fill_(torch.nan)
    incompatible_keys = timm.models.load_checkpoint(model, str(path), strict=False, filter_fn=checkpoint_filter_fn)
    if missing_keys := [key for key, parameter in model.named_parameters() if parameter.isnan().any()]:
        raise ValueError(f"missing keys {format_truncated_list(missing_keys, 2)}")
    unexpected_keys = getattr(incompatible_keys, "unexpected_keys", ())
    if encoder_keys := [key for key in unexpected_keys if key.startswith(("blocks", "reg_", "norm"))]:
        raise ValueError(f"unexpected keys {format_truncated_list(encoder_keys, 2)}")


def _cache_weights(name: str, model: ViT, model_args: dict[str, Any]) -> ModelCard:
    model.head = torch.nn.Identity()
    state_dict, data_config = model.state_dict(), resolve_model_data_config(model)
    image_size, architecture = model.patch_embed.img_size[0], model.pretrained_cfg["architecture"]
    model_card = ModelCard(
        name=name,
        fingerprint=hash_json(hash_tensors(state_dict), architecture, model_args),
        architecture=architecture,
        arguments=model_args,
        **get_vit_dimensions(model),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        native=Preprocess(
            name="native",
            size=image_size,
            resize=math.floor(image_size / data_config["crop_pct"]),
            squash=data_config["crop_mode"] == "squash",
            interpolation=data_config["interpolation"],
            mean=data_config["mean"],
            std=data_config["std"],
        ),
    )
    save_tensors(_get_weights_path(model_card), state_dict)
    return model_card
