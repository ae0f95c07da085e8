"""Does the routes' work that needs the search, the cost model or a file reader.

Only the template and its children import this module.
"""

from typing import Any

from codegen.exports import formats_for
from db.catalog import Catalog
from db.connection import Database
from db.results import Results
from db.studies import Studies
from tensor_ir.errors import InputError
from tensor_ir.task import Task
from tensor_ir.workload import Workload
from tuner.batch_files.batch_file import read_batch
from tuner.budget import check_seed
from tuner.explain import explanation
from tuner.exporting import lookup_for
from tuner.lookup import stored_answer
from tuner.parameters.space import ParameterSpace
from tuner.parameters.study import ParameterSearch

_OPEN_STUDIES = 32


class SlowWork:
    """Gives the routes their JSON or text. A method gives None if its id or key is unknown."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._results, self._studies = Results(self._database), Studies(self._database)
        self._searches: dict[str, ParameterSearch] = {}

    def look_up(self, task: Task, may_predict: bool, format: str | None) -> dict[str, Any]:
        return lookup_for(format, task, self._results, may_predict).to_json(format)

    def describe(self, key: str) -> dict[str, Any] | None:
        """Gives a stored result with its workload, its export formats and its explanation."""
        task = Catalog(self._database).task(key)
        if not (task and (answer := stored_answer(task, self._results))):
            return None
        formats = formats_for(task.target.kind, task.workload.program.is_loops)
        about = {"workload": task.workload.to_json(), "formats": formats}
        return answer.to_json() | about | explanation(answer, self._results.roofline(task.target))

    def export(self, key: str, format: str, description: object = None) -> str | None:
        """Gives a stored result as source code in `format`.

        The source has the names and order of the described workload, or else those it was tuned
        with.
        """
        task = Catalog(self._database).task(key)
        if not (task and self._results.best(task)):
            return None
        if description is not None:
            task = Task(Workload.parse(description), task.target)
            if task.key != key:
                raise InputError(
                    "this workload computes something other than the schedule's, or at other "
                    "sizes; a lookup with a format exports any workload"
                )
        return lookup_for(format, task, self._results).export(format)

    def read_file(self, data: bytes, name: str, op: str | None, sizes: list[str]) -> dict[str, Any]:
        return read_batch(data, name, op, sizes).to_json()

    def define_study(self, definition: dict[str, Any]) -> dict[str, Any] | None:
        """Checks and stores a study's definition, and gives its status."""
        ParameterSpace(definition["configs"], definition["constraints"])
        check_seed(definition["seed"])
        return self.study(self._studies.define(definition))

    def study(self, study_id: str) -> dict[str, Any] | None:
        if not (opened := self._opened(study_id)):
            return None
        definition, search = opened
        status = {"trials": search.trials, "best": search.best and search.best._asdict()}
        return {"id": study_id, "key": definition["key"], "device": definition["device"]} | status

    def ask(self, study_id: str, count: int) -> dict[str, Any] | None:
        opened = self._opened(study_id)
        return {"configs": opened[1].ask(count)} if opened else None

    def tell(self, study_id: str, results: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Stores a study's results, and gives its status. If one result is bad, none is taken."""
        if opened := self._opened(study_id):
            definition, search = opened
            understood = [search.understood(**result) for result in results]
            self._studies.add_all(definition["key"], definition["device"], understood)
        return self.study(study_id)

    def _opened(self, study_id: str) -> tuple[dict[str, Any], ParameterSearch] | None:
        """Gives a study's definition and its search, which is kept for the next request.

        The search is first told of every stored trial, since another replica may have received
        some.
        """
        if not (definition := self._studies.definition(study_id)):
            return None
        trials = self._studies.trials(definition["key"])
        if (search := self._searches.pop(study_id, None)) is None:
            space = ParameterSpace(definition["configs"], definition["constraints"])
            search = ParameterSearch(space, definition["seed"], trials, definition["device"])
        search.catch_up(trials)
        self._searches[study_id] = search
        if len(self._searches) > _OPEN_STUDIES:
            del self._searches[next(iter(self._searches))]
        return definition, search
