"""MSCCL XML, written from a plan and checked. `Check.versions` names the releases that load it."""

from allsum.plans.msccl.checker import Check, check
from allsum.plans.msccl.exporter import Export, export

__all__ = ["Check", "Export", "check", "export"]
