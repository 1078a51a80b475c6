"""MSCCL XML, the programs that MSCCL and RCCL run on GPUs: written from a plan, and checked."""

from allsum.plans.msccl.checker import Check, check
from allsum.plans.msccl.exporter import Export, export

__all__ = ["Check", "Export", "check", "export"]
