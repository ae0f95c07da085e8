"""Does the routes' work that needs the search, the cost model or a file reader.

Only the template and its children import this module.
"""

import json
from typing import Any

from codegen.exports import FORMATS, formats_for
from db.catalog import Catalog
from db.connection import Database
from db.names import Alias
from db.results import Results
from db.studies import Studies
from tensor_ir.errors import InputError
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tuner.answer import Answer
from tuner.batch_files.batch_file import read_batch
from tuner.budget import check_seed
from tuner.explain import explanation
from tuner.exporting import lookup_for
from tuner.lookup import lookup, stored_answer
from tuner.parameters.shared import SharedStudy
from tuner.parameters.space import ParameterSpace

_OPEN_STUDIES = 32


class SlowWork:
    """Gives the routes their JSON or text. A method gives None if its id or key is unknown."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._results, self._studies = Results(self._database), Studies(self._database)
        self._open_studies: dict[str, SharedStudy] = {}  # the last used last

    def look_up(self, task: Task, may_predict: bool, format: str | None) -> dict[str, Any]:
        return lookup_for(format, task, self._results, may_predict).to_json(format)

    def describe(self, key: str, alias_key: str | None) -> dict[str, Any] | None:
        """Gives a stored result with its aliases and its explanation, in the names of one of those."""
        catalog = Catalog(self._database)
        task = catalog.task(key, alias_key)
        if not (task and (answer := stored_answer(task, self._results))):
            return None
        aliases = [
            {"alias": alias.key, "name": alias.name, "from_op": alias.from_op or None}
            | {"inputs": alias.workload and list(json.loads(alias.workload)["inputs"])}
            for alias in catalog.aliases(key)
        ]
        return self._explained(answer) | {"aliases": aliases}

    def explain(self, task: Task) -> dict[str, Any]:
        """Gives a lookup's answer with its explanation."""
        return self._explained(lookup(task, self._results))

    def _explained(self, answer: Answer) -> dict[str, Any]:
        workload, target = answer.task.workload, answer.task.target
        about = {
            "workload": workload.to_json(),
            "from_op": workload.from_op or None,
            "alias": Alias.of(workload).key,
            "formats": formats_for(target.kind, workload.program.is_loops),
        }
        return answer.to_json() | about | explanation(answer, self._results.roofline(target))

    def export(
        self, key: str, format: str, description: object = None, alias_key: str | None = None
    ) -> tuple[str, str] | None:
        """Gives a stored result as source code in `format`, after the name for its file.

        The source has the names and order of the described workload or of the alias, or else those
        it was tuned with.
        """
        task = Catalog(self._database).task(key, alias_key)
        if not (task and self._results.best(task)):
            return None
        if description is not None:
            task = Task(Workload.parse(description), task.target)
            if task.key != key:
                raise InputError(
                    "this workload computes something other than the schedule's, or at other "
                    "sizes; a lookup with a format exports any workload"
                )
        answer = lookup_for(format, task, self._results)
        return answer.subject().prefix + FORMATS[format].suffix, answer.export(format)

    def read_file(self, data: bytes, name: str, op: str | None, sizes: list[str]) -> dict[str, Any]:
        return read_batch(data, name, op, sizes).to_json()

    def define_study(self, definition: dict[str, Any]) -> str:
        """Checks and stores a study's definition, and gives its id."""
        ParameterSpace(definition["configs"], definition["constraints"])
        check_seed(definition["seed"])
        return self._studies.define(definition)

    def study(self, study_id: str) -> SharedStudy | None:
        """Gives a study, which is kept open for the next request."""
        if not (definition := self._studies.definition(study_id)):
            return None
        study = self._open_studies.pop(study_id, None) or SharedStudy(self._studies, definition)
        self._open_studies[study_id] = study
        if len(self._open_studies) > _OPEN_STUDIES:
            del self._open_studies[next(iter(self._open_studies))]
        return study
