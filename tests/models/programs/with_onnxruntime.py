"""Programs that know only packages built on onnxruntime. Each prints its result as JSON."""

import json
import sys


def asr(folder, speech):
    import onnx_asr

    return onnx_asr.load_model("whisper", folder).recognize(speech, language="en")


def captcha():
    import ddddocr
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (150, 50), "white")
    ImageDraw.Draw(picture).text((12, 4), "k7m42", "black", font_size=36)
    return ddddocr.DdddOcr(show_ad=False).classification(picture)


def embeddings():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    # Its own list names mirrors outside the hub too.
    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    texts = ["A shader runs on any GPU.", "The cat sat on the mat, and would not be moved."]
    return [vector.tolist() for vector in TextEmbedding(name).embed(texts)]


def pipeline():
    import onnxruntime
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = load_iris(return_X_y=True)
    x = x.astype("float32")
    fitted = make_pipeline(StandardScaler(), RandomForestClassifier(10, random_state=0)).fit(x, y)
    session = onnxruntime.InferenceSession(to_onnx(fitted, x[:1]).SerializeToString())
    labels, chances = session.run(None, {"X": x[::10]})
    return [[int(label), *row.values()] for label, row in zip(labels, chances, strict=True)]


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
