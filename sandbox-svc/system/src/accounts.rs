//! Reads an image's `/etc/passwd` and `/etc/group`, and adds the sandbox's user to them.

use berth_proto::sandbox::{E2B_HOME, E2B_USER, HOME, USER_ID};

/// The file that lists the users.
pub const PASSWD: &str = "/etc/passwd";
/// The file that lists the groups.
pub const GROUP: &str = "/etc/group";
const NEW_NAME: &str = "sandbox";

/// A user of the sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    /// The login name.
    pub name: String,
    /// The user's id.
    pub uid: u32,
    /// The id of the user's own group.
    pub gid: u32,
    /// The ids of the further groups that list the user.
    pub groups: Vec<u32>,
    /// The home folder.
    pub home: String,
    /// The login shell.
    pub shell: String,
}

/// The content of the two files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Accounts {
    /// The content of [`PASSWD`].
    pub passwd: String,
    /// The content of [`GROUP`].
    pub group: String,
}

fn rows(text: &str, columns: usize) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(move |row| row.len() == columns)
}

impl Accounts {
    /// Reads this system's files. One that is missing lists nobody.
    pub fn read() -> Self {
        let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        Self { passwd: read(PASSWD), group: read(GROUP) }
    }

    /// Finds `USER` or `USER:GROUP`, where each is a name or a number. A number need not be listed.
    pub fn find(&self, text: &str) -> Option<Account> {
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        let number =
            user.parse::<u32>().ok().filter(|&uid| uid != u32::MAX).or((user == "root").then_some(0));
        let named = rows(&self.passwd, 7).find(|row| row[0] == user);
        let row = named
            .or_else(|| rows(&self.passwd, 7).find(|row| number.is_some() && row[2].parse().ok() == number));
        let mut account = match row {
            Some(row) => Account {
                name: row[0].into(),
                uid: row[2].parse().ok()?,
                gid: row[3].parse().ok()?,
                groups: self.groups_of(row[0]),
                home: row[5].into(),
                shell: row[6].into(),
            },
            None => self.unlisted(number?),
        };
        if let Some(group) = group {
            let named = rows(&self.group, 4).find(|row| row[0] == group);
            account.gid = named.map_or(group, |row| row[2]).parse().ok()?;
        }
        // The kernel reads the highest id as "leave the id as it is", which would leave it root's.
        (account.uid != u32::MAX && account.gid != u32::MAX).then_some(account)
    }

    /// Returns the account that commands have when the image is the template's own.
    pub fn usual(&self, is_root: bool) -> Account {
        let id = if is_root { 0 } else { USER_ID };
        let listed = self.find(&id.to_string()).filter(|account| account.uid == id);
        Account {
            gid: id,
            groups: Vec::new(),
            home: HOME.into(),
            ..listed.unwrap_or_else(|| self.unlisted(id))
        }
    }

    /// Returns the account as programs that were written for E2B expect it. Root keeps its name.
    pub fn for_e2b(&self, account: Account) -> Account {
        let is_taken = self.find(E2B_USER).is_some_and(|other| other.uid != account.uid);
        let name = if account.uid == 0 || is_taken { account.name } else { E2B_USER.into() };
        Account { name, home: E2B_HOME.into(), ..account }
    }

    /// Returns the names of a user and a group. One that is not listed goes by its number.
    pub fn names_of(&self, uid: u32, gid: u32) -> (String, String) {
        let name = |text, columns, id: u32| {
            let row = rows(text, columns).find(|row| row[2].parse() == Ok(id));
            row.map_or_else(|| id.to_string(), |row| format!("{:.64}", row[0]))
        };
        (name(&self.passwd, 7, uid), name(&self.group, 4, gid))
    }

    fn groups_of(&self, name: &str) -> Vec<u32> {
        let listing = rows(&self.group, 4).filter(|row| row[3].split(',').any(|member| member == name));
        listing.filter_map(|row| row[2].parse().ok()).collect()
    }

    fn unlisted(&self, uid: u32) -> Account {
        let (name, home) = match uid {
            0 => ("root".into(), "/root"),
            _ => (free_name(&self.passwd, 7, NEW_NAME, uid), HOME),
        };
        Account { name, uid, gid: uid, groups: Vec::new(), home: home.into(), shell: "/bin/sh".into() }
    }

    /// Returns the files with `account` in them, so that a program which looks itself up finds its true name,
    /// group and home. Every other line stays as it is.
    pub fn with(&self, account: &Account) -> Self {
        let Account { name, uid, gid, home, shell, .. } = account;
        let mut passwd = String::new();
        let mut is_listed = false;
        // An account that has been given another name takes the place of the one that had its ids.
        let (old_name, _) = self.names_of(*uid, *gid);
        let is_renamed = name == E2B_USER && home == E2B_HOME && self.find(name).is_none();
        let listed_name = if is_renamed { &old_name } else { name };
        for line in self.passwd.lines() {
            match line.split(':').collect::<Vec<_>>()[..] {
                [listed, password, _, _, comment, _, shell] if listed == listed_name => {
                    // Git takes an author's name from the comment, and refuses an empty one.
                    let comment = if comment.trim_matches(',').is_empty() { name } else { comment };
                    passwd += &format!("{name}:{password}:{uid}:{gid}:{comment}:{home}:{shell}\n");
                    is_listed = true;
                }
                _ => passwd += &format!("{line}\n"),
            }
        }
        if !is_listed {
            passwd += &format!("{name}:*:{uid}:{gid}:{name}:{home}:{shell}\n");
        }
        let group_line = |line: &str| match line.split_once(':') {
            Some((listed, rest)) if is_renamed && listed == old_name => format!("{name}:{rest}\n"),
            _ => format!("{line}\n"),
        };
        let mut group: String = self.group.lines().map(group_line).collect();
        if !rows(&self.group, 4).any(|row| row[2].parse() == Ok(*gid)) {
            group += &format!("{}:*:{gid}:\n", free_name(&self.group, 4, name, *gid));
        }
        Self { passwd, group }
    }
}

fn free_name(text: &str, columns: usize, wanted: &str, id: u32) -> String {
    let is_taken = rows(text, columns).any(|row| row[0] == wanted);
    if is_taken { format!("{wanted}{id}") } else { wanted.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(passwd: &str) -> Accounts {
        let passwd = format!("root:x:0:0:root:/root:/bin/bash\n{passwd}");
        Accounts { passwd, group: "root:x:0:\nstaff:x:50:app,other".into() }
    }

    #[test]
    fn the_sandboxs_user_is_added_or_corrected() {
        let cases = [
            ("", "sandbox:*:1000:1000:sandbox:/home/sandbox:/bin/sh\n"),
            ("node:x:1000:100::/home/node:/bin/bash", "node:x:1000:1000:node:/home/sandbox:/bin/bash\n"),
            ("sandbox:x:7:7::/:/bin/sh", "sandbox1000:*:1000:1000:sandbox1000:/home/sandbox:/bin/sh\n"),
        ];
        for (passwd, last_line) in cases {
            let before = image(passwd);
            let after = before.with(&before.usual(false));
            assert!(after.passwd.starts_with("root:x:0:0:root:/root:") && after.passwd.ends_with(last_line));
            assert!(after.group.contains("app,other\n") && after.group.ends_with(":*:1000:\n"), "{after:?}");
            assert_eq!(after.with(&after.usual(false)), after);
        }
    }

    #[test]
    fn the_user_for_e2b_takes_the_place_of_the_images() {
        for passwd in ["", "node:x:1000:1000::/home/node:/bin/bash"] {
            let before = image(passwd);
            let after = before.with(&before.for_e2b(before.usual(false)));
            assert_eq!(after.names_of(1000, 1000), ("user".into(), "user".into()));
            assert_eq!(after.find("1000").unwrap().home, "/home/user");
            assert_eq!(after.with(&after.for_e2b(after.usual(false))), after);
        }
    }

    #[test]
    fn a_user_is_found_by_name_or_number() {
        let accounts = image("app:x:1001:1002::/srv/app:/bin/sh\nodd:x:4294967295:1::/:/bin/sh");
        let ids = |text| accounts.find(text).map(|found| (found.uid, found.gid, found.groups));
        assert_eq!(ids("app"), Some((1001, 1002, vec![50])));
        assert_eq!(ids("1001:staff"), Some((1001, 50, vec![50])));
        assert_eq!(ids("77"), Some((77, 77, vec![])));
        assert_eq!(["nobody", "", "app:none", "odd", "4294967295", "-1"].map(ids), [const { None }; 6]);
        assert_eq!(Accounts::default().find("root").unwrap().uid, 0);
    }
}
