"""The peer of `benchmarks.serving`: a plain FastAPI endpoint around boosting.

python -m benchmarks.sklearn_server TABLE.csv
"""

import socket
import sys

import pandas as pd
import uvicorn
from fastapi import FastAPI
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

if __name__ == "__main__":
    x = pd.read_csv(sys.argv[1])
    y = x.pop("label")
    categories = (OrdinalEncoder(), make_column_selector(dtype_exclude="number"))
    encoder = make_column_transformer(categories, remainder="passthrough")
    pipeline = make_pipeline(encoder, HistGradientBoostingClassifier(early_stopping=True)).fit(x, y)
    app = FastAPI()

    @app.post("/predict")
    def predict(body: dict):
        rows = pipeline.predict_proba(pd.DataFrame(body["inputs"]))
        return [{"label": str(pipeline.classes_[p.argmax()]), "probability": p.max()} for p in rows]

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
