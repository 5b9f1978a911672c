"""Small models of images, and encoders with random weights that need no download."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

import vdm

HERE = Path(__file__)
SHADES = {"dark": 40, "grey": 128, "light": 215}
# A U-Net that a pipeline of diffusers can express.
EXPORTABLE = {
    "model.network": "unet",
    "model.multipliers": (1, 2),
    "model.attention_levels": (0,),
    "model.network_args.groups": 2,
    "model.schedule": "discrete_cosine",
    "model.prediction": "v",
}
# A student's own config, which reads no teacher until it trains.
STUDENT = {
    "task": "distil",
    "model.teacher": "unread",
}
STUDENT["model.teacher_sample"] = {"steps": 4, "sampler": "ddim", "grid": "uniform"}
_SHARED = {
    "data.dataset": f"{HERE}:Shades",
    "training.num_steps_train": 3,
    "training.num_steps_lr_warmup": 0,
    "training.batch_size_train": 8,
    "training.batch_size_eval": 8,
    "training.eval_repeats": 1,
    "optimizer.learning_rate": 0.01,
    "sample.count": 0,
    "sample.steps": 4,
}


class Shades(vdm.Source):
    """Noisy 8×8 pictures in three shades, each with its label and its name."""

    image_shape = (8, 8, 3)

    def load(self):
        def split(seed, count):
            labels = np.arange(count) % 3
            noise = np.random.default_rng(seed).integers(-8, 9, (count, *self.image_shape))
            images = np.array(list(SHADES.values()))[labels, None, None, None] + noise
            captions = np.array([f"a {list(SHADES)[label]} tile" for label in labels], object)
            return {"images": images.astype(np.uint8), "labels": labels, "captions": captions}

        return {"train": split(0, 48), "test": split(1, 12)}


class KnowsShades(nn.Module):
    """Predicts x: the shade of its label, or a value beyond white without one."""

    @nn.compact
    def __call__(self, z, time, condition, keys):
        shades = jnp.array([*SHADES.values(), 300]) / 127.5 - 1
        unused = self.param("unused", nn.initializers.zeros, ())
        return jnp.broadcast_to(shades[condition["labels"], None, None, None], z.shape) + 0 * unused


class Linear(nn.Module):
    """Learns in a few steps what each condition's shade is."""

    @nn.compact
    def __call__(self, z, time, condition, keys):
        seen = [z.mean((1, 2)), time[:, None] / 1000]
        if "text" in condition:
            seen.append(condition["text"].mean(1, where=condition["text_mask"][..., None]))
        if "reference" in condition:
            seen.append(condition["reference"][:, 0])
        mean = nn.Dense(z.shape[-1], kernel_init=nn.initializers.zeros)(jnp.hstack(seen))
        return jnp.broadcast_to(mean[:, None, None], z.shape)


class KnowsGaussian(nn.Module):
    """Predicts x for values of deviation 0.2, from what each schedule tells a network."""

    schedule: str

    def __call__(self, z, time, condition, keys):
        time = time[:, None, None, None]
        if self.schedule == "flow":
            alpha, sigma = 1 - time / 1000, time / 1000
        elif self.schedule == "edm":  # whose z arrives divided by √(1 + σ²)
            sigma = 0.002 * 40_000 ** (time / 1000)
            alpha, sigma = 1 / jnp.hypot(1, sigma), sigma / jnp.hypot(1, sigma)
        else:
            logs = np.log1p(-np.linspace(1e-4, 0.02, 1000)).cumsum()
            log_square = jnp.interp(time, np.arange(1000), logs)
            alpha, sigma = jnp.exp(log_square / 2), jnp.sqrt(-jnp.expm1(log_square))
        return alpha * 0.04 * z / (alpha**2 * 0.04 + sigma**2)


def straight(t, top=2.0):
    return jnp.ones_like(t), top * t


def denoising(changes=None):
    model = {"network": "dit", "width": 8, "depth": 1, "patch_size": 2, "schedule": "cosine"}
    keys = {"task": "denoising", **{f"model.{name}": value for name, value in model.items()}}
    return traverse_util.unflatten_dict(_SHARED | keys | (changes or {}), sep=".")


def masked(changes=None):
    keys = {"task": "masked", "model.width": 8, "model.depth": 1, "model.head_width": 0}
    return traverse_util.unflatten_dict(_SHARED | keys | (changes or {}), sep=".")


def autoencoder(changes=None):
    model = {"width": 8, "multipliers": (1,), "depth": 0, "patch_size": 2, "latent_channels": 2}
    keys = {"task": "autoencoder", **{f"model.{name}": value for name, value in model.items()}}
    keys["model.middle_attention"] = False
    return traverse_util.unflatten_dict(_SHARED | keys | (changes or {}), sep=".")


def _save(folder, config, layers, tables, seed):
    random = np.random.default_rng(seed)
    weights = {name: random.normal(size=shape) for name, shape in tables.items()}
    for name, shape in layers.items():
        is_norm = len(shape) == 1
        spread = np.prod(shape[1:]) ** -0.5
        weights[f"{name}.weight"] = np.ones(shape) if is_norm else random.normal(0, spread, shape)
        weights[f"{name}.bias"] = np.zeros(shape[0])
    folder.mkdir()
    safetensors.numpy.save_file(jax.tree.map(np.float32, weights), folder / "model.safetensors")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 0}
    config = config | sizes | {"layer_norm_eps": 1e-6, "hidden_act": "gelu"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def bert(folder, seed=0, positions=16):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "tile", *SHADES]
    sizes = {"word": len(words), "token_type": 2, "position": positions}
    tables = {f"embeddings.{name}_embeddings.weight": (size, 8) for name, size in sizes.items()}
    config = {"model_type": "bert", "max_position_embeddings": positions}
    _save(folder, config, {"embeddings.LayerNorm": (8,)}, tables, seed)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def dinov2(folder):
    within = ("norm1", "norm2")
    squares = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    squares += ["attention.output.dense", "mlp.fc1", "mlp.fc2"]
    layers = {f"encoder.layer.0.{n}": (8,) if n in within else (8, 8) for n in (*within, *squares)}
    layers |= {"layernorm": (8,), "embeddings.patch_embeddings.projection": (8, 3, 4, 4)}
    tables = {f"encoder.layer.0.layer_scale{i}.lambda1": (8,) for i in (1, 2)}
    tables |= {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 10, 8)}
    _save(folder, {"model_type": "dinov2", "patch_size": 4}, layers, tables, 0)
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
