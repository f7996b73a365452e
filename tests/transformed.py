"""A model as a run would have it, without the run."""

from utils.model.transforms.pipeline import TransformedModel
from utils.model.transforms.trainable import Choices, trains_adapters_only
from utils.settings import Settings


def transform(model, settings=None, new_token_ids=()):
    settings = settings or Settings(model_name_or_path="model")
    return TransformedModel(model, settings, Choices(trains_adapters_only(model, settings)), new_token_ids)
