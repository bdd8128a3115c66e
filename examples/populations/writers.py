"""Writes this folder's two data sets, from MNIST's images and their real writers."""

import argparse
from pathlib import Path

import numpy as np

STUDENTS = 4  # NIST's series of high-school students. The other writers were government employees.
OFFICES = 3


def write(mnist: Path, writers: Path, out: Path) -> None:
    with np.load(mnist) as images, np.load(writers) as who:
        x, y, writer = images["x_train"], images["y_train"], who["writer_train"]
        student = who["series_train"] == STUDENTS
    rows = {"x": x, "y": y, "segment": np.where(student, "students", "employees")}
    np.savez(out / "writers.npz", client=writer, **rows)
    np.savez(out / "offices.npz", client=np.where(student, writer, -1 - writer % OFFICES), **rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="an .npz with x_train and y_train")
    parser.add_argument("writers", type=Path, help="an .npz with writer_train and series_train")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="default: here")
    write(**vars(parser.parse_args()))
