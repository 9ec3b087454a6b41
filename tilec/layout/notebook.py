"""The hook through which IPython and Jupyter ask an object for its picture."""

from tilec.errors import LayoutError


class ShownAsPicture:
    def _repr_svg_(self) -> str | None:
        """None, for what is too large to draw, makes a notebook show the `repr`."""
        from tilec.layout.drawing import draw

        try:
            return draw(self).svg()
        except LayoutError:
            return None
