"""Modules with torch.nn's arguments, results and state_dict keys."""

from tridnn.nn.recurrent import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN"]
