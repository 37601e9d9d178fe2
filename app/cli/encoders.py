"""The subcommands of `serupa encoders`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from serupa.app.cli.options import CollectionOption, JsonOption, open_collection, with_options
from serupa.app.cli.output import print_json, print_output, print_table
from serupa.options import AddEncoderOptions

NameArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="As `serupa encoders list` shows it.")
]


def list_encoders(as_json: JsonOption = False, collection: CollectionOption = None) -> None:
    """Print the collection's encoders, the default first."""
    with open_collection(collection) as target:
        encoders = target.encoders()
    if as_json:
        return print_json({"encoders": [asdict(encoder) for encoder in encoders]})
    return print_table(
        (
            encoder.name,
            encoder.kind,
            encoder.dimension,
            encoder.metric,
            encoder.ranking,
            "regions" if encoder.regions else "",
            "words" if encoder.takes_words else "",
            "default" if encoder.default else "",
            "older export" if encoder.outdated else "",
        )
        for encoder in encoders
    )


@with_options(AddEncoderOptions)
def add_encoder(
    encoder: Annotated[str, typer.Argument(metavar="NAME|MODEL.onnx|hf:OWNER/NAME")],
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Embed every image with another encoder as well. Searches continue meanwhile."""
    from serupa.app.cli.progress import ProgressBars

    with open_collection(collection) as target, ProgressBars() as progress:
        info = target.add_encoder(encoder, progress=progress, **options)
    if info.outdated:
        print_output(f"{info.name} keeps its older export; for the latest, remove or re-embed it.")
    print_output(f"{info.name} is ready. Next: serupa search IMAGE --encoder {info.name}")


def set_default_encoder(name: NameArgument, collection: CollectionOption = None) -> None:
    """Choose the encoder of the searches that name none."""
    with open_collection(collection) as target:
        target.set_default_encoder(name)
    print_output(f"{name} is the default.")


def remove_encoder(name: NameArgument, collection: CollectionOption = None) -> None:
    """Remove an encoder and its vectors."""
    with open_collection(collection) as target:
        target.remove_encoder(name)
    print_output(f"{name} is removed.")
