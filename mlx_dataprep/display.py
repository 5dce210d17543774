"""Lets a notebook show a result as its page."""


class Displayed:
    __slots__ = ()

    def _repr_html_(self) -> str:
        # The one import against the layers: a notebook asks the result itself, and only `reports` renders.
        from mlx_dataprep.reports.notebook import notebook_html

        return notebook_html(self)
