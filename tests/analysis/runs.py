from npusim.options.settings import Settings
from npusim.runs import pipeline


def run_model(model, keywords):
    return pipeline.run_model(model, Settings.of(**keywords))
