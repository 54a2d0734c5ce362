"""Every command, its Python twin and each feature, beside the plain way with stock libraries."""
