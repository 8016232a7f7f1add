BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'sweep');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'gaudi_sweep','{"format": 1, "id": "2e3ad71d5e504f21aa330bd93a8de935", "space": {"x": {"low": 0.1, "high": 9.0, "log": true}, "kind": ["fine", "nan", "other"]}, "job": ["loop.py"], "metric": "eval_loss", "direction": "minimize"}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_heartbeats" VALUES(1,1,'2026-12-31 16:00:13');
INSERT INTO "trial_heartbeats" VALUES(2,2,'2026-12-31 16:00:14');
INSERT INTO "trial_heartbeats" VALUES(3,3,'2026-12-31 16:00:14');
INSERT INTO "trial_heartbeats" VALUES(4,4,'2026-12-31 16:00:15');
INSERT INTO "trial_heartbeats" VALUES(5,5,'2026-12-31 16:00:16');
INSERT INTO "trial_heartbeats" VALUES(6,6,'2026-12-31 16:00:16');
INSERT INTO "trial_heartbeats" VALUES(7,7,'2026-12-31 16:00:17');
INSERT INTO "trial_heartbeats" VALUES(8,8,'2026-12-31 16:00:17');
INSERT INTO "trial_heartbeats" VALUES(9,9,'2026-12-31 16:00:18');
INSERT INTO "trial_heartbeats" VALUES(10,10,'2026-12-31 16:00:19');
INSERT INTO "trial_heartbeats" VALUES(11,11,'2026-12-31 16:00:19');
INSERT INTO "trial_heartbeats" VALUES(12,12,'2026-12-31 16:00:20');
INSERT INTO "trial_heartbeats" VALUES(13,13,'2026-12-31 16:00:25');
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_intermediate_values" VALUES(1,1,10,2.39646275859106516747e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(2,1,20,1.89646275859106538952e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(3,1,30,1.72979609192439864884e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(4,1,40,1.64646275859106538952e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(5,2,10,1.42650512872089851867e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(6,2,20,9.26505128720898629701e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(7,2,30,0.759838462054232,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(8,2,40,6.76505128720898629701e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(9,3,10,1.50591731494778,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(10,4,10,2.42162597707586568773e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(11,4,20,1.92162597707586568773e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(12,4,30,1.75495931040919894705e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(13,4,40,1.67162597707586568773e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(14,5,10,6.12034859145265883748e+01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(15,6,10,1.07373216452531861087e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(16,6,20,5.7373216452531861087e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(17,6,30,0.407065497858652,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(18,6,40,3.23732164525318666381e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(19,7,10,1.03738615720516857976e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(20,7,20,5.37386157205168579764e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(21,7,30,3.70719490538501950105e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(22,7,40,2.87386157205168635275e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(23,8,10,4.73340999966364393012e+01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(24,9,10,1.01921667734804555216e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(25,10,10,1.01249164052292917048e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(26,11,10,1.0137531058543363116e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(27,12,10,1.01223634206461277074e+00,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(28,12,20,5.12236342064612770741e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(29,12,30,3.45569675397946030059e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(30,12,40,2.6223634206461271523e-01,'FINITE');
INSERT INTO "trial_intermediate_values" VALUES(31,13,10,-1.0,'FINITE');
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'x',1.18172025394805912945e+00,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(2,1,'kind',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(3,2,'x',6.5307360130455327507e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(4,2,'kind',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(5,3,'x',0.711278647892498,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(6,3,'kind',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(7,4,'x',1.19231957841673708031e+00,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(8,4,'kind',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(9,5,'x',7.75909053398184,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(10,5,'kind',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(11,6,'x',2.71536672523839117676e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(12,6,'kind',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(13,7,'x',1.93355003051818213899e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(14,7,'kind',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(15,8,'x',6.80691560081630786527e+00,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(16,8,'kind',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(17,9,'x',1.3862423073923835215e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(18,9,'kind',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(19,10,'x',1.11766007904591749277e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(20,10,'kind',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(21,11,'x',1.17273636655202351253e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(22,11,'kind',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(23,12,'x',1.10618000635577987122e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(24,12,'kind',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
INSERT INTO "trial_params" VALUES(25,13,'x',1.30406118940282422791e-01,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.1, "high": 9.0, "log": true}}');
INSERT INTO "trial_params" VALUES(26,13,'kind',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["fine", "nan", "other"]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,7,'tpe:relative_params:0','"{\"kind\": \"other\", \"x\": 0.19335500305181821}"');
INSERT INTO "trial_system_attributes" VALUES(2,8,'tpe:relative_params:0','"{\"kind\": \"other\", \"x\": 6.806915600816308}"');
INSERT INTO "trial_system_attributes" VALUES(3,9,'tpe:relative_params:0','"{\"kind\": \"nan\", \"x\": 0.13862423073923835}"');
INSERT INTO "trial_system_attributes" VALUES(4,10,'tpe:relative_params:0','"{\"kind\": \"nan\", \"x\": 0.11176600790459175}"');
INSERT INTO "trial_system_attributes" VALUES(5,11,'tpe:relative_params:0','"{\"kind\": \"nan\", \"x\": 0.11727363665520235}"');
INSERT INTO "trial_system_attributes" VALUES(6,12,'tpe:relative_params:0','"{\"kind\": \"other\", \"x\": 0.11061800063557799}"');
INSERT INTO "trial_system_attributes" VALUES(7,13,'tpe:relative_params:0','"{\"kind\": \"nan\", \"x\": 0.13040611894028242}"');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'output_dir','"/tmp/gen/out/trial-0"');
INSERT INTO "trial_user_attributes" VALUES(2,1,'log','"/tmp/gen/out/trial-0.log"');
INSERT INTO "trial_user_attributes" VALUES(3,1,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(4,2,'output_dir','"/tmp/gen/out/trial-1"');
INSERT INTO "trial_user_attributes" VALUES(5,2,'log','"/tmp/gen/out/trial-1.log"');
INSERT INTO "trial_user_attributes" VALUES(6,2,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(7,3,'output_dir','"/tmp/gen/out/trial-2"');
INSERT INTO "trial_user_attributes" VALUES(8,3,'log','"/tmp/gen/out/trial-2.log"');
INSERT INTO "trial_user_attributes" VALUES(9,3,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(10,3,'reason','"eval_loss is nan at step 20"');
INSERT INTO "trial_user_attributes" VALUES(11,4,'output_dir','"/tmp/gen/out/trial-3"');
INSERT INTO "trial_user_attributes" VALUES(12,4,'log','"/tmp/gen/out/trial-3.log"');
INSERT INTO "trial_user_attributes" VALUES(13,4,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(14,5,'output_dir','"/tmp/gen/out/trial-4"');
INSERT INTO "trial_user_attributes" VALUES(15,5,'log','"/tmp/gen/out/trial-4.log"');
INSERT INTO "trial_user_attributes" VALUES(16,5,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(17,5,'reason','"worse than the median at step 10"');
INSERT INTO "trial_user_attributes" VALUES(18,6,'output_dir','"/tmp/gen/out/trial-5"');
INSERT INTO "trial_user_attributes" VALUES(19,6,'log','"/tmp/gen/out/trial-5.log"');
INSERT INTO "trial_user_attributes" VALUES(20,6,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(21,7,'output_dir','"/tmp/gen/out/trial-6"');
INSERT INTO "trial_user_attributes" VALUES(22,7,'log','"/tmp/gen/out/trial-6.log"');
INSERT INTO "trial_user_attributes" VALUES(23,7,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(24,8,'output_dir','"/tmp/gen/out/trial-7"');
INSERT INTO "trial_user_attributes" VALUES(25,8,'log','"/tmp/gen/out/trial-7.log"');
INSERT INTO "trial_user_attributes" VALUES(26,8,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(27,8,'reason','"worse than the median at step 10"');
INSERT INTO "trial_user_attributes" VALUES(28,9,'output_dir','"/tmp/gen/out/trial-8"');
INSERT INTO "trial_user_attributes" VALUES(29,9,'log','"/tmp/gen/out/trial-8.log"');
INSERT INTO "trial_user_attributes" VALUES(30,9,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(31,9,'reason','"eval_loss is nan at step 20"');
INSERT INTO "trial_user_attributes" VALUES(32,10,'output_dir','"/tmp/gen/out/trial-9"');
INSERT INTO "trial_user_attributes" VALUES(33,10,'log','"/tmp/gen/out/trial-9.log"');
INSERT INTO "trial_user_attributes" VALUES(34,10,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(35,10,'reason','"eval_loss is nan at step 20"');
INSERT INTO "trial_user_attributes" VALUES(36,11,'output_dir','"/tmp/gen/out/trial-10"');
INSERT INTO "trial_user_attributes" VALUES(37,11,'log','"/tmp/gen/out/trial-10.log"');
INSERT INTO "trial_user_attributes" VALUES(38,11,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(39,11,'reason','"eval_loss is nan at step 20"');
INSERT INTO "trial_user_attributes" VALUES(40,12,'output_dir','"/tmp/gen/out/trial-11"');
INSERT INTO "trial_user_attributes" VALUES(41,12,'log','"/tmp/gen/out/trial-11.log"');
INSERT INTO "trial_user_attributes" VALUES(42,12,'host','"vm"');
INSERT INTO "trial_user_attributes" VALUES(43,13,'output_dir','"/tmp/gen/out/trial-12"');
INSERT INTO "trial_user_attributes" VALUES(44,13,'log','"/tmp/gen/out/trial-12.log"');
INSERT INTO "trial_user_attributes" VALUES(45,13,'host','"vm"');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,1.64646275859106538952e+00,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,6.76505128720898629701e-01,'FINITE');
INSERT INTO "trial_values" VALUES(3,4,0,1.67162597707586568773e+00,'FINITE');
INSERT INTO "trial_values" VALUES(4,5,0,6.12034859145265883748e+01,'FINITE');
INSERT INTO "trial_values" VALUES(5,6,0,3.23732164525318666381e-01,'FINITE');
INSERT INTO "trial_values" VALUES(6,7,0,2.87386157205168635275e-01,'FINITE');
INSERT INTO "trial_values" VALUES(7,8,0,4.73340999966364393012e+01,'FINITE');
INSERT INTO "trial_values" VALUES(8,12,0,2.6223634206461271523e-01,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-31 16:00:13.626806','2026-12-31 16:00:14.303587');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-31 16:00:14.323043','2026-12-31 16:00:14.939037');
INSERT INTO "trials" VALUES(3,2,1,'FAIL','2026-12-31 16:00:14.960298','2026-12-31 16:00:15.505279');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-31 16:00:15.516843','2026-12-31 16:00:16.126646');
INSERT INTO "trials" VALUES(5,4,1,'PRUNED','2026-12-31 16:00:16.146722','2026-12-31 16:00:16.681029');
INSERT INTO "trials" VALUES(6,5,1,'COMPLETE','2026-12-31 16:00:16.691937','2026-12-31 16:00:17.213038');
INSERT INTO "trials" VALUES(7,6,1,'COMPLETE','2026-12-31 16:00:17.234258','2026-12-31 16:00:17.882063');
INSERT INTO "trials" VALUES(8,7,1,'PRUNED','2026-12-31 16:00:17.916357','2026-12-31 16:00:18.567155');
INSERT INTO "trials" VALUES(9,8,1,'FAIL','2026-12-31 16:00:18.584732','2026-12-31 16:00:19.186824');
INSERT INTO "trials" VALUES(10,9,1,'FAIL','2026-12-31 16:00:19.215913','2026-12-31 16:00:19.881607');
INSERT INTO "trials" VALUES(11,10,1,'FAIL','2026-12-31 16:00:19.916402','2026-12-31 16:00:20.590948');
INSERT INTO "trials" VALUES(12,11,1,'COMPLETE','2026-12-31 16:00:20.629371','2026-12-31 16:00:21.382088');
INSERT INTO "trials" VALUES(13,12,1,'RUNNING','2026-12-31 16:00:25.772932',NULL);
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
