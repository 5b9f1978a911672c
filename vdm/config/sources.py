"""The keys of `data`: those that all sources share, and those that each reads."""

from vdm.config.keys import OWN, DataSetting, Key, Setting

_SIZE = {
    "data.image_size": Key(
        0,
        "The height and width that images are brought to. With 0 they keep their own.",
        at_least=0,
    ),
}
_IMAGES = {
    **_SIZE,
    "data.image_width": Key(
        0, "The width that images are brought to, if it isn't `data.image_size`.", at_least=0
    ),
    "data.channels": Key(
        0,
        "The channels that images are brought to: 1 is grey, 3 colour and 4 with alpha. 0 is a "
        "named set's own, or else 3.",
        at_least=0,
    ),
    "data.levels": Key(
        0,
        "Values are rounded to this many levels; set `model.vocab_size` to the same. 0 is a named "
        "set's own, or else 256.",
        at_least=0,
        at_most=65536,
    ),
    "data.flip": Key(False, "Mirror half of the training images."),
    "data.turn": Key(False, "Turn half of the training images by 1 to 3 quarters."),
    "data.degrade": Key(
        "",
        "Make pairs, with each input made from its target by `downsample`, `blur`, `noise`, "
        "`mask`, `grey`, or your own function.",
        is_part=True,
    ),
    "data.degrade_args": Key({}, "[The arguments](pairs.md#making-the-inputs) of `data.degrade`."),
}
_CROP = {
    "data.crop": Key(
        (),
        "The size of a training window: one number, or one for each axis. Files of pictures "
        "without a `data.image_size` have windows of 32 by default, or less if no picture is "
        "that large.",
        items=int,
        at_least=1,
    ),
}
_VALUE_RANGE = {
    "data.value_range": Key((), "The stored values that stand for black and for white."),
}
_PREPARING = {
    "data.max_damaged": Setting(
        0.25, "The largest share of images that may be unusable.", at_least=0, at_most=1
    ),
    "data.download_seconds": Setting(
        20.0,
        "The longest that one try at a URL may take, or a named set's download may stall.",
        above=0,
    ),
}
_ARGS = {"data.args": Key({}, "Arguments for your own data source, or for TFDS's builder.")}
_URL = {
    "data.url": DataSetting(
        "", "A mirror of CIFAR-10's or text8's archive, or of the folder of MNIST's files."
    ),
}
_EVAL_PATH = {
    "data.eval_path": DataSetting(
        "", "Your test split, if it is apart from `data.path`.", is_path=True
    ),
}
_ANY_OF_YOURS = {
    "data.image_column": Key(
        "", "The column or array that holds the images, their names or the values to learn."
    ),
    "data.test_share": Key(
        0.1, "The share held out of data without a test split.", at_least=0, below=1
    ),
}
_FILES = {
    **_ANY_OF_YOURS,
    "data.use_splits": Key(True, "Take names such as `train` and `test` for splits."),
    "data.split_by": Key(
        "",
        "Examples that agree in this stay on one side of a split: a column, `file`, `folder` or "
        "`top_folder`.",
    ),
    "data.channel_axis": Key(
        "auto",
        "Where arrays have their channels. `none` is for `data.dataset=arrays`.",
        choices=("auto", "first", "last", "none"),
    ),
}
_LABELS = {
    "data.caption_column": DataSetting("", "The column of captions, if it isn't found."),
    "data.caption": DataSetting("", "The caption of every image that has none."),
    "data.label_column": DataSetting("", "The column of labels, if it isn't found."),
    "data.label_case": DataSetting(
        "auto",
        "Whether `cat` and `Cat` are one class. `auto` joins them across splits, and refuses both "
        "within one.",
        choices=("auto", "ignore", "keep"),
    ),
    "data.negative_labels": DataSetting(
        "auto",
        "Whether labels below 0 are classes, or mean that there is no label. `auto` refuses a case "
        "that isn't clear.",
        choices=("auto", "classes", "none"),
    ),
    "data.table_quotes": DataSetting(
        "auto",
        "Whether double quotes in a table enclose cells, as in `csv`, or are plain text.",
        choices=("auto", "csv", "none"),
    ),
}
_DATED_TABLES = {
    "data.time_column": DataSetting(
        "",
        "The column of [a table's](arrays.md#tables) times, if it isn't found. `none` says that "
        "it has none.",
    ),
    "data.id_column": DataSetting(
        "", "The columns that tell a table's series apart, if they aren't found, or `none`."
    ),
    "data.date_format": DataSetting("", "How a table writes its dates, such as `%d/%m/%Y`."),
    "data.table_header": DataSetting(
        "auto", "Whether a table's first row is a header.", choices=("auto", "yes", "no")
    ),
}
_ARRAYS = {
    "data.table_series": DataSetting(
        "auto",
        "In a table without times, whether each of the `rows` is a series, or the `columns` are "
        "the channels of one.",
        choices=("auto", "rows", "columns"),
    ),
    "data.spatial_dims": Key(
        0,
        "The axes in space or time of an example in [arrays](arrays.md): 1 for series, 2 for "
        "fields and 3 for volumes. 0 reads it from the shape, where that is clear.",
        at_least=0,
        at_most=3,
    ),
    "data.spatial_axes": DataSetting(
        (), "The file's names for an example's axes, if those don't show what one is.", items=str
    ),
    **_CROP,
    "data.transforms": Key(
        {},
        "By a channel's name, [its range or transform](downscaling.md#bounds-and-tails) "
        "where the data doesn't settle it: `0,100`, `0,None`, `quantiles` or `linear`.",
    ),
    "data.static_columns": Key(
        (),
        "[Fields without time](downscaling.md#static-fields), such as height, that every example "
        "is given.",
        items=str,
    ),
    "data.input_path": DataSetting(
        "", "[For pairs](pairs.md): the inputs that belong to `data.path`.", is_path=True
    ),
    "data.eval_input_path": DataSetting(
        "", "For pairs: the inputs that belong to `data.eval_path`.", is_path=True
    ),
    "data.input_column": Key("", "The inputs' array, in a file that has several."),
}

_TOKENS = {
    "data.tokenizer": DataSetting(
        "", "A `tokenizer.json`, its folder or a hub's id. Without one, the tokens are bytes."
    ),
    "data.chunk_length": Key(256, "An example of text has so many tokens.", at_least=1),
}
_TEXT = {
    **_TOKENS,
    "data.text_column": DataSetting(
        "", "The column of the text in JSON lines or Parquet, if it isn't found."
    ),
    "data.encoding": DataSetting("utf-8", "The encoding of the text files, by Python's name."),
    **{name: _FILES[name] for name in ("data.test_share", "data.use_splits")},
}

_NAMED = _IMAGES | _PREPARING | _URL | _ARGS
_OF_SOURCES = {
    "files": _IMAGES | _CROP | _VALUE_RANGE | _EVAL_PATH | _FILES | _LABELS | _PREPARING,
    "arrays": _IMAGES | _VALUE_RANGE | _EVAL_PATH | _FILES | _DATED_TABLES | _ARRAYS,
    "series": _ANY_OF_YOURS | _DATED_TABLES,
    "shapes": _SIZE | _EVAL_PATH | _FILES | _LABELS | _PREPARING,
    "text": _TEXT | _EVAL_PATH,
    "cifar10": _NAMED,
    "cifar10_aug": _NAMED,
    "cifar10_aug_with_channel": _NAMED,
    "mnist": _NAMED,
    "fashion_mnist": _NAMED,
    "digits": _NAMED,
    "text8": _TOKENS | _URL | {"data.download_seconds": _PREPARING["data.download_seconds"]},
    "imagenet32": _IMAGES | _PREPARING,
    "imagenet64": _IMAGES | _PREPARING,
    "tfds:NAME": _IMAGES | _CROP | _VALUE_RANGE | _FILES | _LABELS | _PREPARING | _ARGS,
    OWN: _NAMED,
}

DATA_KEYS = {
    "data.dataset": Key(
        "cifar10",
        "The data's source: `files` for whatever `data.path` holds, `text`, a "
        "[named data set](data-sets.md), `tfds:NAME`, or your own.",
        is_part=True,
        parts=_OF_SOURCES,
        refuses_others=True,
    ),
    "data.path": DataSetting(
        "",
        "[Your data](data-formats.md), local or in a bucket. With a named data set, its official "
        "files, to read in place of a download.",
        is_path=True,
    ),
    "data.validation_size": Key(
        0, "Examples cut from the training data, for choosing between settings.", at_least=0
    ),
    "data.validation_share": Key(
        0.0,
        "With no `data.validation_size` and no validation split, this share of the training data "
        "is cut: at most 1,024 examples, and none of fewer than 20.",
        at_least=0,
        at_most=0.3,
    ),
    "data.eval_split": Setting(
        "auto",
        "The split to evaluate. With `auto`, training uses validation if there is one, and "
        "`--mode=eval` uses test.",
        choices=("auto", "train", "validation", "test"),
    ),
    "data.cache_dir": Setting(
        "",
        "Where downloaded, prepared and encoded data is kept. By default `~/.cache/vdm`. "
        "[In a bucket](resuming.md#data-in-a-bucket), each host reads only its own examples.",
        is_path=True,
    ),
    "data.cache_gb": Setting(
        0.0,
        "Data that would take more of a local cache is streamed. 0 is half of the free space.",
        at_least=0,
    ),
    "data.ignore_cache": Setting(False, "Download and prepare the data again."),
    "data.layout": Setting(
        {},
        "The size, type and order of axes of measurements, a text's vocabulary, or the window of "
        "small pictures. It is filled in from their files.",
        is_filled=True,
    ),
    "data.dead_links": Setting(
        "",
        "The URLs that a run found dead. It is filled in, so that resuming sees the same data.",
        is_filled=True,
    ),
    "data.split_on_prepared": Key(
        False,
        "Split by the prepared pixels or voxels and ignore colour profiles, as release 0.1.0 did. "
        "Its runs have it set.",
        is_filled=True,
    ),
    "data.as_release": Key(
        "",
        "`0.2.0` lets [twins](held-out.md#what-counts-as-a-copy) cross the split and reads only an "
        "animation's first frame, as that release did. Its runs have it set.",
        choices=("", "0.2.0"),
        is_filled=True,
    ),
}
