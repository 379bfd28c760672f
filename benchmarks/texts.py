"""Learns Banking77 in English, in three calls, and scores it in five languages.

python -m benchmarks.texts banking77_train.csv banking77_test.csv
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from tfcl import Learner

if __name__ == "__main__":
    train, test = map(pd.read_csv, sys.argv[1:])
    learner = Learner()
    for classes in np.array_split(np.unique(train["category"]), 3):
        task = train[train["category"].isin(classes)]
        learner.partial_fit(task["text"], task["category"])
    print(f"All test questions: {learner.score(test['text'], test['category']):.4f}")
    path = Path(__file__).with_name("banking77_translations.txt")
    translations = pd.read_csv(path, sep="|", comment="#", index_col="row")
    originals = test.loc[translations.index]
    for language, texts in translations.assign(English=originals["text"]).items():
        print(f"{language}: {learner.score(texts, originals['category']):.4f}")
