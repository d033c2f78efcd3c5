"""Turn each line of text into a vector, with a model that each slot loads once.

rayreduce run examples/embeddings.py examples/data/books vectors

It needs `pip install huggingface_hub onnxruntime 'tokenizers>=1'`. Its first run downloads 90 MB.
"""

import numpy as np
import onnxruntime
import pyarrow as pa
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import rayreduce as rr

MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, in ONNX form


class Embedder:
    def __init__(self):
        print(f"Loading {MODEL}")
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(256)
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the other cores have slots of their own
        self.model = onnxruntime.InferenceSession(
            hf_hub_download(MODEL, "onnx/model.onnx"), options
        )

    def __call__(self, texts):
        """For each text, the mean of its tokens' vectors, scaled to length 1."""
        encoded = self.tokenizer.encode_batch(texts)
        tokens = np.array([each.ids for each in encoded])
        mask = np.array([each.attention_mask for each in encoded])
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
        vectors = self.model.run(None, inputs)[0].sum(axis=1, where=mask[..., None] > 0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


embedder = rr.broadcast(load=Embedder)


@rr.batch(size=32)
def embed(lines):
    texts = lines["value"]
    return pa.record_batch({"text": texts, "vector": embedder.value(texts.to_pylist())})


# Text is small beside the work that it makes, so the splits are small too.
job = rr.Job(embed, reducers=0, output_format=rr.ParquetOutput(), split_size="32KiB")
