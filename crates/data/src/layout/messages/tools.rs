//! Tool calls and tool definitions, in the form that transformers' templates take.

use serde_json::{Value, json};
use tokenmill_record::{Fault, function_of, function_tool};

use super::names::{ARGUMENT_FIELDS, CALL_ID_FIELDS, is_label};
use super::parts::take_body;
use crate::Fields;
use crate::layout::is_rendered_column;
use crate::layout::values::{is_among, is_blank, list, object, same_name, string, take};

/// One call or a list of them. Arguments that are JSON text stay so, since some templates want that.
pub(super) fn calls(value: Value) -> Result<Vec<Value>, Fault> {
    list(value, "tool calls", |call| {
        let mut fields = object(call)?;
        fields.retain(|_, value| !value.is_null());
        if fields.get("function").is_some_and(is_plain_function) {
            return Ok(fields.into());
        }
        if let Some(function) = take(&mut fields, &["function"], object)? {
            fields.extend(function);
        }
        let name = take(&mut fields, &["name"], string)?.ok_or_else(|| Fault::new("a call needs a `name`"))?;
        let arguments = take_body(&mut fields, ARGUMENT_FIELDS, Ok)?.unwrap_or_else(|| json!({}));
        let mut call = json!({"type": "function", "function": {"name": name, "arguments": arguments}});
        if let Some(id) = take(&mut fields, CALL_ID_FIELDS, Ok)? {
            call["id"] = id;
        }
        Ok(call)
    })
}

/// Whether it has a name, and no arguments under any other key than `arguments`.
fn is_plain_function(function: &Value) -> bool {
    let Some(fields) = function.as_object() else { return false };
    let filled = || fields.iter().filter(|(_, value)| !is_blank(value)).map(|(key, _)| key);
    let has_other_arguments = match &function["arguments"] {
        Value::Null => !filled().all(|key| is_label(key)),
        padding if padding == "" => filled().any(|key| is_among(ARGUMENT_FIELDS, key)),
        _ => false,
    };
    function["name"].is_string() && !has_other_arguments
}

/// OpenAI's older `functions`, which are what its tools wrap.
pub(in crate::layout) fn function_definitions(value: Value) -> Result<Vec<Value>, Fault> {
    let functions = list(value, "a list of functions", object)?.into_iter();
    Ok(functions.map(|fields| if fields.contains_key("function") { fields.into() } else { wrapped(fields) }).collect())
}

/// A column of tools. One in no vendor's own form stays as it is, as transformers would hand it to the template.
pub(in crate::layout) fn tool_definitions(value: Value) -> Result<Vec<Value>, Fault> {
    let tools = list(value, "a list of tools", |tool| {
        let mut fields = object(tool)?;
        // Vertex AI lists several in one, and Bedrock wraps each.
        if let Some(functions) =
            take(&mut fields, &["function_declarations", "tool_spec"], |inner| list(inner, "tools", object))?
        {
            return Ok(functions.into_iter().map(wrapped).collect());
        }
        let is_anthropics = fields.get("input_schema").is_some_and(Value::is_object);
        Ok(vec![if is_anthropics { wrapped(fields) } else { fields.into() }])
    })?;
    Ok(tools.concat())
}

/// A table gives every tool the parameters of all, and some writers of JSON spell out the absent ones as nulls.
pub(in crate::layout) fn has_null_parameter(tool: &Value) -> bool {
    let parameters = function_of(tool)["parameters"]["properties"].as_object();
    parameters.is_some_and(|parameters| parameters.values().any(Value::is_null))
}

/// Whether a template writes this field of an object as it stands: tools, a call's arguments or Gemini's `response` to one.
pub(crate) fn is_rendered_field(object: &Fields, key: &str, value: &Value) -> bool {
    let is_body = || ARGUMENT_FIELDS.contains(&key) || key == "response";
    match value {
        Value::Object(_) if is_body() => object.contains_key("name"),
        Value::Object(_) | Value::Array(_) => is_rendered_column(key),
        _ => false,
    }
}

/// A function's name, description and schema, as OpenAI's chat API has them.
fn wrapped(definition: Fields) -> Value {
    let mut function = Fields::new();
    for (key, value) in definition {
        match value {
            Value::Null => {}
            _ if key == "type" && value == "function" => {}
            Value::Object(mut schema) if same_name("input_schema", &key) => {
                function.insert("parameters".into(), schema.shift_remove("json").unwrap_or(schema.into()));
            }
            _ => _ = function.insert(key, value),
        }
    }
    function_tool(function.into())
}
