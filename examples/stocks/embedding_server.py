"""Serves the model all-MiniLM-L6-v2 on this machine, at an OpenAI-compatible `/embeddings`.

Usage: python3 embedding_server.py [PORT]. The first start downloads the model, which has 90 MB, from Hugging Face.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"

settings = Tokenizer.from_pretrained(MODEL)
settings.padding = None
settings.truncation = Truncation(max_length=256)
tokenizer = settings.compile()
session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(text: str) -> list[float]:
    """Returns the mean of the tokens' vectors, which is how this model was trained to be used."""
    ids = numpy.array([tokenizer.encode(text).ids], dtype=numpy.int64)
    inputs = {
        "input_ids": ids,
        "attention_mask": numpy.ones_like(ids),
        "token_type_ids": numpy.zeros_like(ids),
    }
    vector: list[float] = session.run(None, inputs)[0][0].mean(axis=0).tolist()
    return vector


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        data = [{"index": index, "embedding": embed(text)} for index, text in enumerate(texts)]
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"object": "list", "model": MODEL, "data": data}).encode())

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 7430), Handler)
    print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()
