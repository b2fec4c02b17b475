"""The passes between lowering and code generation."""
