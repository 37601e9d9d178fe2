"""Text search against the SigLIP peer: by class names, in other languages, and by captions.

SCRATCH is the same cache as for benchmarks.accuracy.
"""

import csv
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import serupa
from benchmarks.labelled import embed_files, iter_datasets
from benchmarks.measuring import print_result, run_benchmark
from benchmarks.peers import siglip
from benchmarks.peers.control import Peer

TRANSLATED_CLASSES = (
    "airplanes anchor ant butterfly camera chair crab cup elephant "
    "lamp revolver scissors starfish sunflower umbrella watch"
)
# Translated by a language model.
TRANSLATIONS = {
    "English": (
        "airplane, anchor, ant, butterfly, camera, chair, crab, cup, elephant, "
        "lamp, revolver, scissors, starfish, sunflower, umbrella, wristwatch"
    ),
    "German": (
        "Flugzeug, Anker, Ameise, Schmetterling, Fotoapparat, Stuhl, Krabbe, Tasse, Elefant, "
        "Lampe, Revolver, Schere, Seestern, Sonnenblume, Regenschirm, Armbanduhr"
    ),
    "French": (
        "avion, ancre, fourmi, papillon, appareil photo, chaise, crabe, tasse, éléphant, "
        "lampe, revolver, ciseaux, étoile de mer, tournesol, parapluie, montre"
    ),
    "Spanish": (
        "avión, ancla, hormiga, mariposa, cámara, silla, cangrejo, taza, elefante, lámpara, "
        "revólver, tijeras, estrella de mar, girasol, paraguas, reloj de pulsera"
    ),
    "Dutch": (
        "vliegtuig, anker, mier, vlinder, fototoestel, stoel, krab, kopje, olifant, "
        "lamp, revolver, schaar, zeester, zonnebloem, paraplu, horloge"
    ),
    "Indonesian": (
        "pesawat terbang, jangkar, semut, kupu-kupu, kamera, kursi, kepiting, cangkir, gajah, "
        "lampu, pistol, gunting, bintang laut, bunga matahari, payung, jam tangan"
    ),
    "Russian": (
        "самолёт, якорь, муравей, бабочка, фотоаппарат, стул, краб, чашка, слон, "
        "лампа, револьвер, ножницы, морская звезда, подсолнух, зонт, наручные часы"
    ),
    "Japanese": (
        "飛行機, 錨, アリ, 蝶, カメラ, 椅子, カニ, カップ, 象, "
        "ランプ, リボルバー, はさみ, ヒトデ, ひまわり, 傘, 腕時計"
    ),
    "Chinese": (
        "飞机, 锚, 蚂蚁, 蝴蝶, 相机, 椅子, 螃蟹, 杯子, 大象, "
        "台灯, 左轮手枪, 剪刀, 海星, 向日葵, 雨伞, 手表"
    ),
    "Arabic": (
        "طائرة, مرساة, نملة, فراشة, كاميرا, كرسي, سلطعون, فنجان, فيل, "
        "مصباح, مسدس, مقص, نجم البحر, عباد الشمس, مظلة, ساعة يد"
    ),
}


def compute_precision(collection: serupa.Collection, queries_by_label, k=16):
    """Return the mean precision@k."""
    is_relevant = [
        hit.label == label
        for label, query in queries_by_label.items()
        for hit in collection.search(text=query, k=k)
    ]
    return np.mean(is_relevant)


def score_peer(vectors: np.ndarray, labels: list[str], texts: dict[str, str], k: int) -> float:
    """Return the peer's precision@k among `vectors`. `texts` has a query for each label."""
    embedder = siglip.Embedder(Peer("SigLIP").model_directory, thread_count=1)
    similarities = embedder.embed_texts([*texts.values()]) @ vectors.T
    nearest_labels = np.array(labels)[np.argsort(-similarities)[:, :k]]
    return (nearest_labels == np.array([*texts])[:, None]).mean()


def benchmark_captions(data_directory: Path, cache_directory: Path, includes_peer: bool):
    image_directory = data_directory / "captions/images"
    with (data_directory / "captions/captions.csv").open() as file:
        captions = {row["path"]: row["caption"] for row in csv.DictReader(file)}
    with serupa.Collection(cache_directory / "captions") as collection:
        collection.index(image_directory)
        is_first = [collection.search(text=text)[0].path == path for path, text in captions.items()]
    print_result(f"captions: the right image first {np.mean(is_first):.3f}")
    if includes_peer:
        files = [image_directory / path for path in captions]
        vectors, _ = embed_files("SigLIP", files, cache_directory)
        precision = score_peer(vectors, [*captions], captions, k=1)
        print_result(f"  the peer: {precision:.3f}")


def main(
    data: Path,
    scratch: Path,
    only: Annotated[list[str] | None, typer.Option()] = None,
    peer: bool = True,
):
    for dataset in iter_datasets(data, scratch, only or ("ucmerced", "caltech101", "groceries")):
        labels = [file.parent.name for file in dataset.list_indexed_files()]
        texts = {label: re.sub("[_-]", " ", label) for label in labels}
        k = 1 if dataset.query_directory else 16
        with dataset.open_collection() as collection:
            print_result(f"{dataset.name}: P@{k} {compute_precision(collection, texts, k):.3f}")
            if peer:
                vectors, _ = embed_files("SigLIP", dataset.list_indexed_files(), scratch)
                print_result(f"  the peer: {score_peer(vectors, labels, texts, k):.3f}")
            if dataset.name == "caltech101":
                for language, translations in TRANSLATIONS.items():
                    queries = dict(
                        zip(TRANSLATED_CLASSES.split(), translations.split(", "), strict=True)
                    )
                    print_result(f"  {language}: {compute_precision(collection, queries):.2f}")
    benchmark_captions(data, scratch, peer)


if __name__ == "__main__":
    run_benchmark(main)
