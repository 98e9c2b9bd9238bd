"""Where version 1's pickles look for `loader.features`, as in a saved module or a Lightning checkpoint."""

from airflow_torch.prepare.encoding.kinds.categorical import FittedCategorical
from airflow_torch.prepare.encoding.kinds.column import FittedColumn
from airflow_torch.prepare.encoding.kinds.label import FittedLabel
from airflow_torch.prepare.encoding.kinds.numeric import FittedNumeric
from airflow_torch.prepare.encoding.kinds.tokens import FittedTokens

__all__ = ["FittedCategorical", "FittedColumn", "FittedLabel", "FittedNumeric", "FittedTokens"]
