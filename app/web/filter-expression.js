/** @file Parses the expressions of the `where` parameter, such as "price>=10". */
import { collectionInfo } from "./collection-info.js";

const OPERATOR_AND_VALUE = /^([!<>=]=|[:=<>])(.*)/s;

/**
 * Returns `{field, operator, value}`, or `{}` if `expression` names no known field. The longest
 * matching field name is used, since a name may contain a colon.
 */
export function parseFilterExpression(expression) {
  const candidateFields = collectionInfo.fields
    .map(({ name }) => name)
    .filter((name) => expression.toLowerCase().startsWith(name.toLowerCase()))
    .sort((a, b) => b.length - a.length);
  for (const field of candidateFields) {
    const [, operator, value] = expression.slice(field.length).match(OPERATOR_AND_VALUE) ?? [];
    if (operator) return { field, operator, value };
  }
  return {};
}
