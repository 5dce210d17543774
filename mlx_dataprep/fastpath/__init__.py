"""Faster ways to the same results. Everything else works without this package.

Running a chat template is slow, and judging its output takes several runs for each row. But most rows of a dataset
differ only in words that the template copies without looking at them. So:

1. `shapes` splits a row into its shape (roles, keys, tags, the number of calls and tools) and its texts and values.
2. `tracer` runs the template once for each shape, on `placeholders`, and watches every operation on them. The result
   is a skeleton: the output with placeholders in it, and the conditions that the run relied on. If the template looked
   for `</think>` in a text, for example, the skeleton holds only for texts without it. If it does something that no
   condition covers, such as cutting a text short, there is no skeleton and Jinja renders each row. Where a template
   spells out tools field by field, `tool_loops` renders that part once for each distinct tool.
3. `mask_layouts` cuts a skeleton at control tokens, so that a row's offset or exact mask follows from the lengths of
   its encoded parts.
4. `batch_measurer` fills in the parts for a block of rows and encodes them in one call to one of the `encoders`. The
   template rules judge the first row of each shape, and the others share the verdict.

`simple_chat_parser` spares plain chats the general parser. `engine` offers skeletons and encoders as an `Engine`, for
the rows that are judged one by one. `spot_checks` are the probes on which that engine must agree with mlx-lm.
"""
