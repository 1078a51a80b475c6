from allsum.runtime.programs.encoding import ProgramEncoder as Lowering

__all__ = ["Lowering"]
