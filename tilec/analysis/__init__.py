"""Facts about IR that several passes, or a pass and the lowering, rely on."""
