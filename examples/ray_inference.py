"""Classify every photo in a folder with an ONNX model, on Ray Data. Each actor opens one engine.

    pip install "ray[data]" "pumice[onnx]"
    python examples/ray_inference.py model.onnx photos --actors 2 -o labels.csv

The model takes [N, 3, size, size], normalised as for ImageNet, and gives a score for each class.
"""

import argparse
import csv
import os
import pickle

import numpy as np
import ray

import pumice as pm

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Classifier:
    """Ray makes one of these in each actor's process, and calls it with batches."""

    def __init__(self, pickled_model: bytes) -> None:
        # Unpickling opens this process's engine and uploads the weights. The model comes as bytes, so that none of
        # Ray's other processes does that on the way.
        self.model = pickle.loads(pickled_model)
        self.mean, self.deviation = (pm.matrix(values).reshape(3, 1, 1) for values in (MEAN, DEVIATION))

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with pm.no_grad():
            images = pm.matrix(batch["image"]).permute(0, 3, 1, 2) / 255
            chances = pm.softmax(self.model((images - self.mean) / self.deviation).flatten(1))
            return {"path": batch["path"], "label": chances.argmax(1).numpy(), "chance": chances.max(1).numpy()}


def classify(model: pm.nn.Module, folder: str, size: int, actors: int, batch_size: int) -> ray.data.Dataset:
    photos = ray.data.read_images(os.path.abspath(folder), size=(size, size), mode="RGB", include_paths=True)
    # On a cluster, add num_gpus so that Ray places the actors, and set PUMICE_DEVICE where a node has several GPUs.
    return photos.map_batches(
        Classifier,
        fn_constructor_args=(pickle.dumps(model),),
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=actors),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("-o", "--output", default="labels.csv")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    labels = classify(pm.load_onnx(options.model), options.folder, options.size, options.actors, options.batch_size)
    with open(options.output, "w", newline="") as file:
        table = csv.DictWriter(file, ("path", "label", "chance"))
        table.writeheader()
        table.writerows(labels.iter_rows())


if __name__ == "__main__":
    main()
