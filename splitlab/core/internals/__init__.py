"""Every private torch name that splitlab uses, so that a new torch release has one place to break."""
