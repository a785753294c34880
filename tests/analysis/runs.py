from npusim import pipeline
from npusim.options.settings import Settings


def run_model(model, keywords):
    return pipeline.run_model(model, Settings.of(**keywords))
