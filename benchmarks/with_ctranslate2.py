"""CTranslate2's side: beam 5 in float32. Arguments: model directory, JSON file of pieces, sentences in a batch.

The threads each take a batch of their own, which is quicker than sharing one.
"""

import json
import os
import sys
import time
from pathlib import Path

import ctranslate2

directory, sources, rows = sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), int(sys.argv[3])
threads = int(os.environ["OMP_NUM_THREADS"])
translator = ctranslate2.Translator(directory, compute_type="float32", inter_threads=threads, intra_threads=1)
options = {"beam_size": 5, "max_batch_size": rows, "max_decoding_length": 2 * max(map(len, sources)) + 12}
translator.translate_batch(sources[:20], **options)
start = time.perf_counter()
results = translator.translate_batch(sources, **options)
print(json.dumps({"seconds": time.perf_counter() - start, "pieces": [result.hypotheses[0] for result in results]}))
