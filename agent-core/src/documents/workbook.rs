//! The sheets of a workbook, with a line for each row and a tab between cells.

use std::io::Cursor;

use calamine::{Data, ExcelDateTime, Range, Reader, open_workbook_auto_from_rs};

use super::Lines;

pub(super) fn read(bytes: &[u8], lines: &mut Lines) -> Result<(), String> {
    let mut workbook = open_workbook_auto_from_rs(Cursor::new(bytes)).map_err(|_| {
        "it is an archive, an old Word or PowerPoint file, or a workbook that is damaged or needs a password"
    })?;
    let names = workbook.sheet_names();
    lines.push(format_args!(
        "Sheets: {names:?}. Each line is a row's number and then its cells, with tabs between."
    ));
    for name in &names {
        let formulas = workbook.worksheet_formula(name).unwrap_or_default();
        match workbook.worksheet_range(name) {
            Ok(values) => read_sheet(name, &values, &formulas, lines),
            Err(cause) => lines.push(format_args!("## Sheet {name:?} cannot be read: {cause}")),
        }
        if lines.is_enough() {
            break;
        }
    }
    Ok(())
}

fn read_sheet(name: &str, values: &Range<Data>, formulas: &Range<String>, lines: &mut Lines) {
    let ends = || values.end().into_iter().chain(formulas.end());
    let (Some(last_row), Some(last_column)) = (ends().map(|end| end.0).max(), ends().map(|end| end.1).max())
    else {
        return lines.push(format_args!("## Sheet {name:?} is empty"));
    };
    lines.push(format_args!("## Sheet {name:?}, {} rows", last_row + 1));
    for row in 0..=last_row {
        let cell = |column| match (values.get_value((row, column)), formulas.get_value((row, column))) {
            // A program that writes a workbook stores no results for its formulas.
            (None | Some(Data::Empty), Some(formula)) if !formula.is_empty() => format!("={formula}"),
            // Some store 0 instead, as XlsxWriter does.
            (Some(Data::Float(0.0) | Data::Int(0)), Some(formula)) if !formula.is_empty() => {
                format!("={formula} (stored as 0)")
            }
            (Some(Data::DateTime(moment)), _) => show_time(moment),
            (value, _) => value.map(Data::to_string).unwrap_or_default(),
        };
        let escaped = |text: String| text.replace('\t', "\\t").replace('\n', "\\n").replace('\r', "");
        let cells = (0..=last_column).map(cell).map(escaped).collect::<Vec<_>>().join("\t");
        if !cells.trim().is_empty() {
            lines.push(format_args!("{}\t{}", row + 1, cells.trim_end_matches('\t')));
        }
        if lines.is_enough() {
            return;
        }
    }
}

fn show_time(moment: &ExcelDateTime) -> String {
    // A time of day is stored as a part of the first day.
    if moment.is_duration() || moment.as_f64() < 1.0 {
        let seconds = (moment.as_f64().abs() * 86_400.0).round() as u64;
        let sign = if moment.as_f64() < 0.0 { "-" } else { "" };
        return format!("{sign}{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    match moment.to_ymd_hms_milli() {
        (year, month, day, 0, 0, 0, _) => format!("{year}-{month:02}-{day:02}"),
        (year, month, day, hour, minute, second, _) => {
            format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
        }
    }
}
