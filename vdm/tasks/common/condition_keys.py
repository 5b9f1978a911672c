"""The config keys of conditions, and what they must mean together."""

from ml_collections import ConfigDict

from vdm.config.keys import Key, Setting, checked
from vdm.errors import UserError

FIELDS = {"class": "labels", "text": "text", "image": "reference"}  # of a batch, by kind
USUAL_TEXT_LENGTH = 32  # For a dry run, which reads no data, and for the user's own encoder.

KEYS = {
    "model.conditions": Key((), "Any of `class`, `text` and `image`.", items=str),
    "model.condition_drop": Key(
        0.12,
        "How often training drops each condition, for classifier-free guidance.",
        at_least=0,
        below=1,
    ),
    "model.classes": Key(0, "The number of classes.", at_least=0),
    "model.text_encoder": Key(
        "sentence-transformers/all-MiniLM-L6-v2",
        "A T5, BERT or CLIP, as a hub's id or a folder; or your own.",
        is_part=True,
    ),
    "model.text_encoder_args": Key({}, "Arguments for your own."),
    "model.text_length": Key(
        0,
        "The most tokens of a prompt. 0 fits the data's longest caption, from 16 up to 128.",
        at_least=0,
        is_filled=True,
    ),
    "model.text_width": Key(
        0, "That encoder's width. 0 reads it from the encoder.", at_least=0, is_filled=True
    ),
    "model.image_encoder": Key(
        "facebook/dinov2-small", "A DINOv2, as a hub's id or a folder; or your own.", is_part=True
    ),
    "model.image_encoder_args": Key({}, "Arguments for your own."),
    "model.image_encoder_size": Key(224, "The size at which it sees an image.", at_least=1),
    "model.image_tokens": Key(
        (), "The number and width of its tokens. Empty reads them.", items=int, is_filled=True
    ),
    "sample.label": Setting((), "Classes, taken in turn. By default all.", items=int),
    "sample.prompt": Setting("", "The text that samples follow."),
    "sample.prompt_file": Setting("", "UTF-8 text with a prompt on each line.", is_path=True),
    "sample.reference": Setting("", "A picture or a folder to condition on.", is_path=True),
    "sample.guidance": Setting(
        1.0, "The scale of classifier-free guidance. 1 is plain conditional sampling.", at_least=0
    ),
    "sample.guidance_interval": Setting(
        (0.0, 1.0), "The times between which it applies.", at_least=0, at_most=1
    ),
}


def check(model: ConfigDict, sample: ConfigDict) -> None:
    for kind in model.conditions:
        checked("model.conditions", Key("", "", choices=tuple(FIELDS)), kind)
    if "class" in model.conditions and not model.classes:
        raise UserError("model.conditions has class, so set model.classes to their number.")
    if model.text_length in (1, 2):
        raise UserError("model.text_length must be at least 3, or 0 to fit the data's captions.")
    if sample.prompt and sample.prompt_file:
        raise UserError("Set sample.prompt or sample.prompt_file, but not both.")
    if sample.guidance != 1 and not (model.conditions and model.condition_drop):
        lack = "model.condition_drop is 0" if model.conditions else "model.conditions is empty"
        raise UserError(
            f"sample.guidance is {sample.guidance:g}, which needs a model trained both with "
            f"a condition and without. Here {lack}. Set sample.guidance to 1."
        )
    interval = sample.get("guidance_interval", (0, 1))
    if len(interval) != 2 or interval[0] > interval[1]:
        raise UserError(f"sample.guidance_interval must be two rising times, not {interval}.")
