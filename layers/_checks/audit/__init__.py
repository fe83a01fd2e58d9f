"""Checks that the ranks train one model: the audit, and the exact comparison of replicas."""

from .hooks import audited_call, register_model
from .replicas import check_replicas
